//! safetensors files, read and written one tensor at a time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Shape, Tensor};
use safetensors::View;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Error, Result};

/// The format's own limit on a header.
const HEADER_LIMIT: u64 = 100_000_000;

/// A safetensors file whose header has been checked. Tensors are read only when asked for, and with no mapping, so a
/// rank's memory holds its own alone. The file stays open, so it may be moved or replaced meanwhile.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: Option<File>,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    /// Reads the header, and refuses a file that is cut off or is not safetensors.
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(Error::io(path))?;
        let size = file.metadata().map_err(Error::io(path))?.len();
        let mut prefix = [0; 8];
        let header_size = file.read_exact(&mut prefix).map_or(u64::MAX, |()| u64::from_le_bytes(prefix));
        if header_size > HEADER_LIMIT.min(size.saturating_sub(8)) {
            return Err(Error::damaged(path, format!("its {size} bytes do not hold a whole safetensors header")));
        }
        let mut header = vec![0; header_size as usize];
        file.read_exact(&mut header).map_err(Error::io(path))?;
        let header: Metadata = serde_json::from_slice(&header).map_err(|error| Error::damaged(path, error))?;
        let data_start = 8 + header_size;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if size != expected {
            return Err(Error::damaged(path, format!("it has {size} bytes, but its header describes {expected}")));
        }
        Ok(Self { path: path.into(), file: Some(file), header, data_start })
    }

    /// Opens the file for each read instead, so that removing it frees its space.
    pub(super) fn closed(self) -> Self {
        Self { file: None, ..self }
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The names of its tensors.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// A tensor's dtype and shape.
    pub fn form(&self, name: &str) -> Result<(DType, &[usize])> {
        let info = self.info(name)?;
        let unknown = |_| Error::Invalid(format!("{}: {name} has the dtype {:?}", self.path.display(), info.dtype));
        Ok((info.dtype.try_into().map_err(unknown)?, &info.shape))
    }

    /// Reads a tensor to the host.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.decode(name, &self.bytes(name)?)
    }

    /// Reads these rows of a matrix to the host.
    pub fn read_rows(&self, name: &str, rows: Range<usize>) -> Result<Tensor> {
        let (dtype, width) = match self.form(name)? {
            (dtype, &[height, width]) if rows.end <= height => (dtype, width),
            (_, shape) => return Err(Error::Invalid(format!("{name} is {shape:?}, which has no rows {rows:?}"))),
        };
        let mut bytes = vec![0; rows.len() * width * dtype.size_in_bytes()];
        self.reader_from(name, rows.start * width * dtype.size_in_bytes())?(&mut bytes)?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &[rows.len(), width], &Device::Cpu)?)
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| Error::damaged(&self.path, format!("it has no tensor {name}")))
    }

    /// Reads a tensor's bytes, whatever its dtype.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (start, end) = self.info(name)?.data_offsets;
        let mut bytes = vec![0; end - start];
        self.reader(name)?(&mut bytes)?;
        Ok(bytes)
    }

    /// Each call of the result fills its argument with a tensor's next bytes.
    pub(crate) fn reader(&self, name: &str) -> Result<impl FnMut(&mut [u8]) -> Result<()>> {
        self.reader_from(name, 0)
    }

    fn reader_from(&self, name: &str, offset: usize) -> Result<impl FnMut(&mut [u8]) -> Result<()>> {
        let mut next = self.data_start + (self.info(name)?.data_offsets.0 + offset) as u64;
        let file = self.file.as_ref().map_or_else(|| File::open(&self.path), File::try_clone);
        let file = file.map_err(Error::io(&self.path))?;
        Ok(move |bytes: &mut [u8]| {
            let start = next;
            next += bytes.len() as u64;
            file.read_exact_at(bytes, start).map_err(Error::io(&self.path))
        })
    }

    pub(crate) fn decode(&self, name: &str, bytes: &[u8]) -> Result<Tensor> {
        let (dtype, shape) = self.form(name)?;
        Ok(Tensor::from_raw_buffer(bytes, dtype, shape, &Device::Cpu)?)
    }
}

/// What a file's header says of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Form<'a> {
    pub name: &'a str,
    pub dtype: DType,
    pub shape: &'a Shape,
    /// Unless there are none, the header lists these in its place. Their elements are its own, in their order.
    pub pieces: &'a [(String, Vec<usize>)],
}

impl Form<'_> {
    /// The names and the shapes under which it is listed.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let own = self.pieces.is_empty().then(|| (self.name, self.shape.dims()));
        own.into_iter().chain(self.pieces.iter().map(|(name, shape)| (&**name, &**shape)))
    }

    pub fn bytes(&self) -> usize {
        self.shape.elem_count() * self.dtype.size_in_bytes()
    }
}

/// Writes and syncs a file, and returns each tensor's CRC-32. `tensors` has one for each of the `forms`, of any dtype.
pub(crate) fn write(path: &Path, forms: &[Form], tensors: impl Iterator<Item = Result<Tensor>>) -> Result<Vec<u32>> {
    let bytes = |(tensor, form): (Result<Tensor>, &Form)| {
        let host = tensor?.detach().to_dtype(form.dtype)?.contiguous()?.to_device(&Device::Cpu)?;
        Ok(View::data(&host).into_owned())
    };
    write_bytes(path, forms, tensors.zip(forms).map(bytes))
}

/// [`write`] for the bytes of each tensor.
pub(crate) fn write_bytes(
    path: &Path,
    forms: &[Form],
    tensors: impl Iterator<Item = Result<impl AsRef<[u8]>>>,
) -> Result<Vec<u32>> {
    // On a full disk, a half-written file would only keep it full.
    write_whole(path, forms, tensors).inspect_err(|_| drop(std::fs::remove_file(path)))
}

fn write_whole(
    path: &Path,
    forms: &[Form],
    tensors: impl Iterator<Item = Result<impl AsRef<[u8]>>>,
) -> Result<Vec<u32>> {
    let mut end = 0;
    let locate = |(dtype, (name, shape)): (DType, (&str, &[usize]))| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.size_in_bytes();
        (name.to_string(), TensorInfo { dtype: dtype.into(), shape: shape.into(), data_offsets: (start, end) })
    };
    let entries = forms.iter().flat_map(|form| form.entries().map(|entry| (form.dtype, entry)));
    // Older versions of transformers refuse a file without this entry.
    let notes = HashMap::from([("format".into(), "pt".into())]);
    let header = Metadata::new(Some(notes), entries.map(locate).collect()).map_err(candle_core::Error::from)?;
    let mut header = serde_json::to_vec(&header).map_err(candle_core::Error::wrap)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = BufWriter::new(File::create(path).map_err(Error::io(path))?);
    let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(Error::io(path));
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    let mut checksums = Vec::new();
    for bytes in tensors {
        let bytes = bytes?;
        put(bytes.as_ref())?;
        checksums.push(crc32fast::hash(bytes.as_ref()));
    }
    file.flush().and_then(|()| file.get_ref().sync_all()).map_err(Error::io(path))?;
    Ok(checksums)
}

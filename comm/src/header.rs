//! What travels ahead of a message's tensors, and the limits on it. Integers are little-endian.
//!
//! ```text
//! tag: u64 | note: u32 length, bytes | u32 count of tensors, each: dtype: u8 (0 for none), u8 count, u64 dimensions
//! ```

use candle_core::{DType, Tensor};

use crate::error::require;
use crate::{Error, Message, Result};

const MAX_NOTE_BYTES: usize = 64 << 10;
const MAX_TENSORS: usize = 4096;
const MAX_DIMENSIONS: usize = 32;
const MAX_MESSAGE_BYTES: usize = 16 << 30;
pub(crate) const MAX_HEADER_BYTES: usize = 16 + MAX_NOTE_BYTES + MAX_TENSORS * (2 + 8 * MAX_DIMENSIONS);

/// Every dtype that candle can compute with. The code on the wire is the position here, plus one.
const DTYPES: [DType; 10] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3]
};

/// A tensor's dtype and shape.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TensorMeta {
    pub dtype: DType,
    pub dims: Vec<usize>,
}

impl TensorMeta {
    pub fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype(), dims: tensor.dims().to_vec() }
    }

    pub fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size_in_bytes()
    }
}

impl std::fmt::Display for TensorMeta {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}", self.dtype.as_str(), self.dims)
    }
}

/// A header exists only once it is known to be within the limits.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Header {
    pub tag: u64,
    pub note: Vec<u8>,
    pub metas: Vec<Option<TensorMeta>>,
}

impl Header {
    pub fn of(tag: u64, message: &Message) -> Result<Self> {
        let metas = message.tensors.iter().map(|tensor| tensor.as_ref().map(TensorMeta::of)).collect();
        Self { tag, note: message.note.clone(), metas }.checked()
    }

    fn checked(self) -> Result<Self> {
        let (note, count) = (self.note.len(), self.metas.len());
        require!(note <= MAX_NOTE_BYTES, "a note of {note} bytes is past the limit of 64 KiB; send a tensor");
        require!(count <= MAX_TENSORS, "a message of {count} tensors is past the limit of {MAX_TENSORS}");
        let mut total = 0usize;
        for meta @ TensorMeta { dtype, dims } in self.metas.iter().flatten() {
            require!(DTYPES.contains(dtype), "a tensor of dtype {} cannot be sent", dtype.as_str());
            require!(dims.len() <= MAX_DIMENSIONS, "a tensor of {} dimensions is past the limit of 32", dims.len());
            // An empty tensor's other dimensions count too, since its strides are their products.
            let span = dims.iter().fold(dtype.size_in_bytes(), |span, &dim| span.saturating_mul(dim.max(1)));
            total = total.saturating_add(span);
            require!(total <= MAX_MESSAGE_BYTES, "a tensor of {meta} takes its message past the limit of 16 GiB");
        }
        Ok(self)
    }

    pub fn payload_bytes(&self) -> usize {
        self.metas.iter().flatten().map(TensorMeta::bytes).sum()
    }

    /// The memory that the message takes while it waits for its receive. An overhead is added, so that empty
    /// messages count towards the stash limit too.
    pub fn footprint(&self) -> usize {
        self.payload_bytes() + self.note.len() + 128 * (1 + self.metas.len())
    }

    /// The message, with each tensor made by `make`.
    pub fn into_message(self, mut make: impl FnMut(&TensorMeta) -> Result<Tensor>) -> Result<Message> {
        let tensors = self.metas.iter().map(|meta| meta.as_ref().map(&mut make).transpose());
        Ok(Message::new(tensors.collect::<Result<_>>()?).with_note(self.note))
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.tag.to_le_bytes());
        out.extend((self.note.len() as u32).to_le_bytes());
        out.extend(&self.note);
        out.extend((self.metas.len() as u32).to_le_bytes());
        for meta in &self.metas {
            let Some(TensorMeta { dtype, dims }) = meta else {
                out.push(0);
                continue;
            };
            out.extend([1 + DTYPES.iter().take_while(|&known| known != dtype).count() as u8, dims.len() as u8]);
            out.extend(dims.iter().flat_map(|&dim| (dim as u64).to_le_bytes()));
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes).ok_or_else(|| Error::Invalid("a message's header is garbled".into()))?.checked()
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        let bytes = &mut bytes;
        let tag = u64::from_le_bytes(take(bytes)?);
        let note_length = u32::from_le_bytes(take(bytes)?) as usize;
        let note = bytes.split_off(..note_length)?.to_vec();
        let count = Some(u32::from_le_bytes(take(bytes)?) as usize).filter(|&count| count <= MAX_TENSORS)?;
        let meta = |_| {
            let [code] = take(bytes)?;
            let Some(index) = code.checked_sub(1) else { return Some(None) };
            let [dimensions] = take(bytes)?;
            let dims = (0..dimensions).map(|_| usize::try_from(u64::from_le_bytes(take(bytes)?)).ok());
            Some(Some(TensorMeta { dtype: *DTYPES.get(usize::from(index))?, dims: dims.collect::<Option<_>>()? }))
        };
        let metas = (0..count).map(meta).collect::<Option<_>>()?;
        bytes.is_empty().then_some(Self { tag, note, metas })
    }
}

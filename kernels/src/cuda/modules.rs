//! The PTX of `kernels/cuda`, and its kernels on each GPU.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaFunction;
use candle_core::cuda::cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
use candle_core::cuda::cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use candle_core::{CudaDevice, Error, Result};
use parking_lot::Mutex;

use super::delta;
use super::flash::Flash;

macro_rules! modules {
    ($($file:literal)*) => {
        [$((concat!($file, ".ptx"), include_str!(concat!(env!("OUT_DIR"), "/", $file, ".ptx")))),*]
    };
}

static MODULES: [(&str, &str); 17] = modules!(
    "convolution" "copies" "cross_entropy" "delta_rule" "elementwise" "flash_attention" "gate" "grouped_product"
    "head_norm" "norm" "optimizer" "packed" "random" "routing" "simple_attention" "sinks" "sums"
);

/// By their context, which they keep open.
static LOADED: Mutex<Vec<(usize, Arc<Modules>)>> = Mutex::new(Vec::new());

/// All kernels on one GPU.
pub struct Modules {
    functions: HashMap<String, CudaFunction>,
    /// The best for this card first.
    pub flash: Vec<Flash>,
}

/// The built-in text, or the file of this name in the folder `GIRANDOLE_KERNELS`, so that kernels can be tuned on a host
/// with no Rust.
fn ptx(name: &str, built_in: &'static str) -> Result<Cow<'static, str>> {
    let Some(folder) = std::env::var_os("GIRANDOLE_KERNELS").map(PathBuf::from) else { return Ok(built_in.into()) };
    match std::fs::read_to_string(folder.join(name)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound && folder.is_dir() => Ok(built_in.into()),
        read => read.map(Cow::from).map_err(|error| Error::Msg(format!("GIRANDOLE_KERNELS: {folder:?}: {error}"))),
    }
}

impl Modules {
    /// The first call for a GPU loads them, which can wait for it.
    pub fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        let context = device.cuda_stream().context().cu_ctx().addr();
        if let Some((_, modules)) = LOADED.lock().iter().find(|(own, _)| *own == context) {
            return Ok(modules.clone());
        }
        let modules = Arc::new(Self::load(device)?);
        LOADED.lock().push((context, modules.clone()));
        Ok(modules)
    }

    fn load(device: &CudaDevice) -> Result<Self> {
        let (context, mut functions) = (device.cuda_stream().context().clone(), HashMap::new());
        for (name, built_in) in MODULES {
            let ptx = ptx(name, built_in)?;
            let module = context.load_module(ptx.as_ref().into()).w()?;
            for (name, _) in ptx.split(".entry ").skip(1).filter_map(|rest| rest.split_once('(')) {
                functions.insert(name.to_string(), module.load_function(name).w()?);
            }
        }
        let mut flash: Vec<_> = functions.keys().filter_map(|name| Flash::named(name)).collect();
        let of_delta = functions.keys().filter_map(|name| Some((name, delta::shared_bytes(name)?)));
        for (name, bytes) in flash.iter().map(|kernel| (&kernel.name, kernel.shared_bytes())).chain(of_delta) {
            functions[name].set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes as i32).w()?;
        }
        let shared_bytes = context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR).w()?;
        flash.sort_by_key(|kernel| kernel.preference(shared_bytes as usize));
        Ok(Self { functions, flash })
    }

    pub fn function(&self, name: &str) -> Result<&CudaFunction> {
        self.functions.get(name).ok_or_else(|| Error::Msg(format!("there is no CUDA kernel {name}")))
    }
}

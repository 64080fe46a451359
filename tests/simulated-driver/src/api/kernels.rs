//! The driver's modules and launches. The limits are those of the smallest card with compute capability 8.x.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::{LazyLock, OnceLock};

use parking_lot::Mutex;

use super::{Out, code, refuse};
use crate::machine::machine;
use crate::ptx::{self, Kernel, Launch, Module};
use crate::settings::SETTINGS;
use crate::violation;

const MOST_THREADS: usize = 1024;
const LARGEST_BLOCK: [usize; 3] = [1024, 1024, 64];
const LARGEST_GRID: [usize; 3] = [i32::MAX as usize, 65535, 65535];
const MOST_ARGUMENT_BYTES: usize = 32764;
/// A block gets more shared memory than the first only if `cuFuncSetAttribute` has asked for it.
const USUAL_SHARED_BYTES: usize = 48 << 10;
const MOST_SHARED_BYTES: usize = 99 << 10;

/// A module's text, which is parsed once however many devices load it. It is never freed, nor are the types below.
struct Source {
    text: &'static str,
    parsed: OnceLock<Module>,
}

struct LoadedModule {
    device: usize,
    source: &'static Source,
    functions: Mutex<HashMap<String, &'static Function>>,
}

struct Function {
    device: usize,
    module: &'static Module,
    name: String,
    /// Decoded at its first launch, or when an attribute is read, since a program looks up many more than it runs.
    kernel: OnceLock<Kernel>,
    /// What `cuFuncSetAttribute` has asked for.
    most_dynamic_shared_bytes: Mutex<Option<usize>>,
}

fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

fn source_of(text: &str) -> &'static Source {
    static SOURCES: LazyLock<Mutex<BTreeMap<&str, &Source>>> = LazyLock::new(Mutex::default);
    let mut sources = SOURCES.lock();
    sources.get(text).copied().unwrap_or_else(|| {
        let source = leak(Source { text: String::from(text).leak(), parsed: OnceLock::new() });
        *sources.entry(source.text).or_insert(source)
    })
}

impl Function {
    fn kernel(&self) -> &Kernel {
        self.kernel.get_or_init(|| ptx::decode(self.module, &self.name).unwrap_or_else(|error| violation(error)))
    }

    fn most_threads(&self) -> usize {
        self.kernel().most_threads.unwrap_or(MOST_THREADS).min(MOST_THREADS)
    }

    fn check_limits(&self, Launch { grid, block, dynamic_shared_bytes, arguments }: &Launch) -> Result<(), String> {
        let kernel = self.kernel();
        let fits =
            |sizes: &[usize; 3], most: [usize; 3]| sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
        let most_threads = self.most_threads();
        let most_shared = match *self.most_dynamic_shared_bytes.lock() {
            Some(asked) => asked.min(MOST_SHARED_BYTES.saturating_sub(kernel.shared_bytes)),
            None => USUAL_SHARED_BYTES.saturating_sub(kernel.shared_bytes),
        };
        if !fits(grid, LARGEST_GRID) {
            Err(format!("a grid of {grid:?}, which is empty or past {LARGEST_GRID:?}"))
        } else if !fits(block, LARGEST_BLOCK) || block.iter().product::<usize>() > most_threads {
            Err(format!("a block of {block:?}, which is empty, or past {LARGEST_BLOCK:?} or {most_threads} threads"))
        } else if let Some(required) = kernel.required_threads.filter(|required| required != block) {
            Err(format!("a block of {block:?}, where it requires {required:?}"))
        } else if *dynamic_shared_bytes > most_shared || kernel.shared_bytes > USUAL_SHARED_BYTES {
            Err(format!("{} static and {dynamic_shared_bytes} dynamic bytes of shared memory", kernel.shared_bytes))
        } else if arguments.len() > MOST_ARGUMENT_BYTES {
            Err(format!("{} bytes of arguments", arguments.len()))
        } else {
            Ok(())
        }
    }
}

calls! {
    fn cuModuleLoadData(module: Out<&LoadedModule>, text: *const c_char) {
        // SAFETY: the caller passes a C string.
        let text = unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_else(|_| violation("a module is not PTX"));
        let device = machine().note(0, "load module", "");
        module.write(leak(LoadedModule { device, source: source_of(text), functions: Mutex::default() }))
    }
    /// Modules are kept, since their kernels may still be queued.
    fn cuModuleUnload() {}
    fn cuModuleGetFunction(out: Out<&Function>, module: &LoadedModule, name: *const c_char) {
        // SAFETY: the caller passes a C string.
        let (name, mut functions) = (unsafe { CStr::from_ptr(name) }.to_string_lossy(), module.functions.lock());
        if !functions.contains_key(&*name) {
            let Source { text, parsed } = module.source;
            let parsed = parsed.get_or_init(|| Module::parse(text).unwrap_or_else(|error| violation(error)));
            if !parsed.has_kernel(&name) {
                return code::NOT_FOUND;
            }
            let (device, name, (kernel, most_dynamic_shared_bytes)) = (module.device, name.to_string(), Default::default());
            functions.insert(name.clone(), leak(Function { device, module: parsed, name, kernel, most_dynamic_shared_bytes }));
        }
        out.write(functions[&*name])
    }
    fn cuFuncGetAttribute(value: Out<c_int>, attribute: c_int, function: &Function) {
        const MOST_THREADS_OF_BLOCK: c_int = 0;
        if attribute != MOST_THREADS_OF_BLOCK {
            violation(format_args!("the function attribute {attribute} is not simulated"));
        }
        value.write(function.most_threads() as c_int)
    }
    fn cuFuncSetAttribute(function: &Function, attribute: c_int, value: c_int) {
        const MOST_DYNAMIC_SHARED_BYTES: c_int = 8;
        if attribute != MOST_DYNAMIC_SHARED_BYTES {
            violation(format_args!("the function attribute {attribute} is not simulated"));
        }
        if value < 0 || value as usize > MOST_SHARED_BYTES {
            let reason = format!("kernel {} asks for {value} bytes of shared memory", function.name);
            return refuse(code::INVALID_VALUE, reason);
        }
        function.most_dynamic_shared_bytes.lock().replace(value as usize)
    }
    fn cuLaunchKernel(
        function: &'static Function, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint,
        shared_bytes: c_uint, stream: usize, pointers: *const *const u8, packed: usize
    ) {
        let (kernel, mut arguments) = (function.kernel(), Vec::new());
        if packed != 0 {
            violation("packed arguments are not simulated");
        }
        for (index, place) in kernel.parameters.iter().enumerate() {
            arguments.resize(place.start, 0);
            // SAFETY: the caller passes a pointer to a value for each of the kernel's parameters.
            arguments.extend(unsafe { std::slice::from_raw_parts(*pointers.add(index), place.len()) });
        }
        let [grid, block] = [[grid_x, grid_y, grid_z], [x, y, z]].map(|sizes| sizes.map(|size| size as usize));
        let launch = Launch { grid, block, dynamic_shared_bytes: shared_bytes as usize, arguments };
        if let Err(reason) = function.check_limits(&launch) {
            return refuse(code::INVALID_VALUE, format_args!("kernel {} is launched with {reason}", kernel.name));
        }
        let mut machine = machine();
        if machine.stream(stream).device != function.device {
            violation(format_args!("wrong device: kernel {} was loaded on device {}", kernel.name, function.device));
        }
        machine.note(stream, "blocks", format_args!("{} {} {shared_bytes}", kernel.name, grid.iter().product::<usize>()));
        let is_broken = SETTINGS.broken_kernel.as_ref().is_some_and(|start| kernel.name.starts_with(start));
        machine.launch(stream, "launch", &kernel.name, move |access| if !is_broken { access.run_kernel(kernel, &launch) })
    }
}

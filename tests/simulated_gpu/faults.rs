//! Planted faults, each of which the simulated driver must catch. A violation aborts the process, so each is made in a
//! child.

use std::process::Command;

use candle_core::cuda::cudarc::driver::{CudaContext, PushKernelArg};
use candle_core::{DType, Tensor};

use crate::driver::Outcome;
use crate::gpu::{Gpu, address, launch, shape};

const CASE: &str = "SIMULATED_FAULT";

/// Runs `plant` on each case in a child. It must be caught with the case's words, or run clean if there are none.
fn check<T>(cases: &[(T, &str)], plant: impl Fn(&Gpu, &T) -> Outcome) -> Outcome {
    if let Ok(index) = std::env::var(CASE) {
        let gpu = Gpu::open();
        plant(&gpu, &cases[index.parse::<usize>()?].0)?;
        return Ok(gpu.stream.context().synchronize()?);
    }
    let test = std::thread::current().name().expect("a test's thread has its name").to_string();
    for (index, (_, words)) in cases.iter().enumerate() {
        let mut child = Command::new(std::env::current_exe()?);
        let child = child.args(["--ignored", "--exact", &test]).env(CASE, index.to_string()).output()?;
        let (stdout, stderr) = (String::from_utf8_lossy(&child.stdout), String::from_utf8_lossy(&child.stderr));
        let is_caught = !child.status.success() && stderr.contains("violation") && stderr.contains(words);
        assert!(
            if words.is_empty() { stdout.contains("1 passed") } else { is_caught },
            "case {index}: {stdout}{stderr}"
        );
    }
    Ok(())
}

/// The PTX of `faults.cu`, which the first process compiles for its children.
fn compile() -> Outcome<String> {
    let ptx = crate::gpu::built("faults.ptx");
    if std::env::var_os(CASE).is_none() {
        let mut nvcc = Command::new(std::env::var("SIMULATED_NVCC")?);
        nvcc.args(["--ptx", "-arch=sm_80", "-Werror=all-warnings", "-o"]).arg(&ptx);
        assert!(nvcc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/simulated_gpu/faults.cu")).status()?.success());
    }
    Ok(std::fs::read_to_string(ptx)?)
}

#[test]
#[ignore = "needs the simulated driver"]
fn faults_inside_kernels_are_caught() -> Outcome {
    let cases = [
        (("bounds", 0), ""),
        (("bounds", 1), "lane 31 is out of bounds, with 4 bytes"),
        (("bounds", 2), "lane 0 is out of bounds, with 4 bytes"),
        (("bounds", 3), "in Shared memory"),
        (("bounds", 4), "in Local memory"),
        (("bounds", 5), "`st.global"),
        (("alignment", 0), ""),
        (("alignment", 1), "`ld.global.v4"),
        (("alignment", 2), "is misaligned, with 16 bytes at 0x4"),
        (("races", 0), ""),
        (("races", 1), "writes what another thread wrote"),
        (("races", 2), "reads what another thread wrote"),
        (("races", 3), "writes what another thread read"),
        (("races", 4), "at byte 4: lane 0 reads what another thread wrote"),
        (("races", 5), "at byte 512: lane 0 reads what another thread wrote"),
        (("copies", 0), ""),
        (("copies", 1), "reads the target of a cp.async that nobody waited for"),
        (("copies", 2), "reads what another thread wrote"),
        (("copies", 3), "reads the target of a cp.async that nobody waited for"),
        (("copies", 4), "ends with a cp.async that nobody waited for"),
        (("control", 0), ""),
        (("control", 1), "a device assert failed"),
        (("control", 2), "wait for others that never come"),
        (("control", 3), "missing from its own member mask"),
    ];
    let ptx = compile()?;
    check(&cases, |gpu, &(kernel, fault)| {
        let values = gpu.stream.alloc_zeros::<i32>(64)?;
        Ok(launch(&gpu.stream, &gpu.load(&ptx, kernel)?, shape(1, 64), &[address(&values), fault])?)
    })
}

#[test]
#[ignore = "needs the simulated driver"]
fn uses_of_a_buffer_on_two_streams_need_an_event_unless_both_read() -> Outcome {
    let cases = [
        (("increment", "event", "inspect"), ""),
        (("inspect", "event", "increment"), ""),
        (("inspect", "event", "free"), ""),
        (("inspect", "no event", "inspect"), ""),
        (("increment", "this thread waits", "inspect"), ""),
        (("inspect", "another thread waits", "free"), ""),
        (("increment", "another thread waits", "inspect"), "is read by kernel inspect"),
        (("increment", "no event", "inspect"), "is read by kernel inspect"),
        (("inspect", "no event", "increment"), "is written by kernel increment"),
        (("increment", "no event", "increment"), "is written by kernel increment"),
        (("increment", "no event", "copy"), "is read by copy"),
        (("copy", "no event", "increment"), "is written by kernel increment"),
        (("inspect", "no event", "free"), "is freed by free"),
        (("free", "event", "inspect"), "out of bounds"),
        (("free", "event", "copy"), "its buffer is freed"),
    ];
    let ptx = compile()?;
    check(&cases, |gpu, &(first, between, second)| {
        let (context, home) = (gpu.stream.context(), &gpu.stream);
        let (side, values) = (context.new_stream()?, home.alloc_zeros::<i32>(64)?.leak());
        home.synchronize()?;
        for (stream, action) in [(&side, first), (home, second)] {
            // SAFETY: the memory is simulated, and its misuse is the point.
            #[allow(unsafe_code)]
            let slice = std::mem::ManuallyDrop::new(unsafe { stream.upgrade_device_ptr::<i32>(values, 64) });
            match action {
                "copy" => drop(stream.clone_dtod(&*slice)?),
                "free" => drop(std::mem::ManuallyDrop::into_inner(slice)),
                kernel => launch(stream, &gpu.load(&ptx, kernel)?, shape(1, 64), &[values, 1 << 20])?,
            }
            match between {
                "event" => home.join(&side)?,
                "this thread waits" => side.synchronize()?,
                "another thread waits" => {
                    std::thread::scope(|scope| scope.spawn(|| side.synchronize()).join()).unwrap()?
                }
                _ => {}
            }
            // This fixes which use runs first, and orders nothing.
            context.synchronize()?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs the simulated driver"]
fn memory_and_streams_of_another_device_are_caught() -> Outcome {
    check(
        &[("free", "wrong device: free on a stream of device 0"), ("copy", "uses memory of device 0")],
        |gpu, &action| {
            let buffer = gpu.stream.alloc_zeros::<u8>(4)?;
            let other = CudaContext::new(1)?;
            if action == "copy" {
                let (stream, from) = (other.new_stream()?, buffer.leak());
                other.bind_to_thread()?;
                // SAFETY: as above.
                #[allow(unsafe_code)]
                unsafe {
                    candle_core::cuda::cudarc::driver::result::memcpy_dtod_async(from, from, 4, stream.cu_stream())?;
                }
                stream.synchronize()?;
            }
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs the simulated driver"]
fn what_is_not_simulated_is_an_error_by_name_even_if_it_is_never_reached() -> Outcome {
    let cases = [
        ("add.s32 a, a, 1;", ""),
        ("nanosleep.u32 a;", "`nanosleep.u32` on line 1: this instruction is not simulated"),
        ("add.sat.s32 a, a, 1;", "the modifier `.sat` is not simulated"),
        ("bar.sync 0, 32;", "the operand Literal(32) is not simulated"),
        ("mov.u32 a, %clock;", "`%clock` is not declared, or not simulated"),
        ("call.uni vprintf, (a);", "the function vprintf is not simulated"),
        ("// }\n", ""),
        ("/* b */ add.s32 a, a, 1;", "line 1 of the PTX"),
        ("\n{ .pragma \"nounroll\"; add.s32 a, a, 1; }", "line 2 of the PTX"),
        ("{", "a brace is never closed"),
    ];
    check(&cases, |gpu, code| {
        let kernel = gpu.load(&format!(".entry kernel() {{ .reg .b32 a; ret; {code} }}"), "kernel")?;
        Ok(launch(&gpu.stream, &kernel, shape(1, 1), &[])?)
    })
}

#[test]
#[ignore = "needs the simulated driver"]
fn a_structure_of_pointers_is_no_fault() -> Outcome {
    let gpu = Gpu::open();
    let (kernel, lists) =
        (gpu.load(&compile()?, "add_to_each")?, [(); 3].map(|()| gpu.stream.clone_htod(&[1, 2]).unwrap()));
    let table = [address(&lists[0]), address(&lists[1]), address(&lists[2]), 10];
    // SAFETY: the table is laid out as the kernel's structure, and each list has an element for each thread.
    #[allow(unsafe_code)]
    unsafe {
        gpu.stream.launch_builder(&kernel).arg(&table).launch(shape(3, 2))?;
    }
    assert_eq!(lists.map(|list| gpu.stream.clone_dtoh(&list).unwrap()), [[11, 12], [12, 13], [13, 14]]);
    Ok(())
}

#[test]
#[ignore = "needs the simulated driver"]
fn fresh_memory_is_nan_in_every_format() -> Outcome {
    let gpu = Gpu::open();
    for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
        // SAFETY: the memory is simulated, and what it holds is the point.
        #[allow(unsafe_code)]
        let fresh = unsafe { Tensor::empty(5, dtype, &gpu.device) }?;
        assert!(fresh.to_dtype(DType::F64)?.to_vec1::<f64>()?.iter().all(|value| value.is_nan()), "{dtype:?}");
    }
    Ok(())
}

//! With the `cuda` feature, compiles each file of `cuda` to PTX for compute capability 8.0 and later.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The compiler that the environment names, or else the one on `PATH`, or else the toolkit's.
fn nvcc() -> PathBuf {
    let variable = |name: &str| {
        println!("cargo::rerun-if-env-changed={name}");
        env::var_os(name).map(PathBuf::from)
    };
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).chain(["/usr/local/cuda".into()]);
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(toolkits.map(|toolkit| toolkit.join("bin")));
    let found = folders.map(|folder| folder.join("nvcc")).find(|file| file.is_file());
    variable("NVCC").or(found).expect("the cuda feature needs nvcc: put it on PATH, or set NVCC")
}

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=cuda");
    let (nvcc, out) = (nvcc(), PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")));
    let mut compilers = Vec::new();
    for source in fs::read_dir("cuda")? {
        let source = source?.path();
        if let Some(name) = source.file_name().filter(|_| source.extension().is_some_and(|found| found == "cu")) {
            let mut command = Command::new(&nvcc);
            command.args(["-std=c++17", "-arch=compute_80", "--ptx", "-o"]);
            compilers
                .push((command.arg(out.join(Path::new(name).with_extension("ptx"))).arg(&source).spawn()?, source));
        }
    }
    for (mut compiler, source) in compilers {
        assert!(compiler.wait()?.success(), "{} could not compile {}", nvcc.display(), source.display());
    }
    Ok(())
}

//! Compiles the schemas in `proto/` to Rust, without `protoc`.
//!
//! `OUT_DIR` receives one `PACKAGE.rs` for each schema, and `descriptors.bin`, the encoded
//! `FileDescriptorSet` that readers of the protobuf text format work from.

use std::{env, error::Error, fs, path::PathBuf};

const SCHEMAS: &[&str] = &["onnx.proto", "caffe2.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    // A host may dlclose the library while its threads run, and a reload must not revive old handles.
    if env::var("CARGO_CFG_TARGET_OS")? == "linux" {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    }
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);

    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.open_files(SCHEMAS)?;
    fs::write(out_dir.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    // `Bytes` fields share the input buffer, so weights are not copied while decoding.
    prost_build::Config::new().bytes(["."]).compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}

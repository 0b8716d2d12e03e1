//! The `glow-onnxifi` program. The library holds its logic, so that the Python package can offer it too.

fn main() -> std::process::ExitCode {
    onnxifi::cli::main(std::env::args_os()).into()
}

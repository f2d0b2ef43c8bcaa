//! The `sluice` program.

fn main() -> std::process::ExitCode {
    kube_sluice::main()
}

fn main() -> std::process::ExitCode {
    gpu_hooks::cli::epilog::main()
}

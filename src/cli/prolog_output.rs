//! What `gpu-prolog` prints on standard output for its caller to `eval`.

use std::{
    fs,
    io::{self, IsTerminal},
    os::unix::fs::{FileTypeExt, MetadataExt},
};

use clap::ValueEnum;

use super::hook::Arguments;
use crate::{os::process, report::exports::Format};

/// Returns the syntax of the exports outside a scheduler. It is needed before the arguments are
/// parsed, so that a usage error also fails the caller's `eval`.
pub fn get_manual_format(arguments: &Arguments) -> Format {
    get_format_option(arguments).unwrap_or_default()
}

/// Returns the syntax of the exports for a site's prologue, or `None` if none may be printed.
///
/// Without `eval` or a redirection, standard output is the job's own file or terminal. With `eval`
/// it is a pipe, and the default syntax is that of the calling shell.
pub fn get_script_format(arguments: &Arguments) -> Option<Format> {
    let output = fs::metadata("/proc/self/fd/1").ok()?;
    let is_job_output = io::stdout().is_terminal() || (output.is_file() && output.uid() != 0);
    if is_job_output {
        return None;
    }
    let is_read_by_csh = output.file_type().is_fifo() && process::is_called_from_csh();
    let default = if is_read_by_csh { Format::Csh } else { Format::Sh };
    Some(get_format_option(arguments).unwrap_or(default))
}

fn get_format_option(arguments: &Arguments) -> Option<Format> {
    Format::from_str(arguments.find_option_value("--format")?, true).ok()
}

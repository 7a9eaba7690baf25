//! Finds the lines with which a site's own scripts assign GPUs.
//!
//! Such a script would run beside the hooks. Inside a fence it counts the job's GPUs from zero, so
//! its locks collide, and its variables replace ours.

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use crate::{
    model::{
        job::DEVICE_VARIABLES,
        survey::{Level, Note},
        text::{joined, printable},
    },
    os::files,
};

/// A comment that exempts its line.
const KEEP_COMMENT: &str = "gpu-hooks: keep";
const MAX_SCRIPT_BYTES: u64 = 1 << 20;
const MAX_SCRIPT_COUNT: usize = 1024;
const MAX_DIRECTORY_COUNT: usize = 64;
const MAX_LINES_SHOWN: usize = 8;

/// Whether `setup` has installed its own call of `gpu-prolog`, or is about to.
#[derive(Clone, Copy, PartialEq)]
pub enum Hooks {
    Installed,
    NotInstalled,
}

/// Returns a problem for each script that assigns GPUs, among `scripts`, the login profiles that
/// refer to jobs, and the scripts that any of them runs.
pub fn find_conflicts(scripts: Vec<PathBuf>, hooks: Hooks) -> Vec<Note> {
    let mut queue = VecDeque::from(scripts);
    queue.extend(list_directory(Path::new("/etc/profile.d")).filter(|path| is_job_profile(path)));

    let mut visited = BTreeSet::new();
    let mut notes = Vec::new();
    while let Some(path) = queue.pop_front()
        && visited.len() < MAX_SCRIPT_COUNT
    {
        let Ok(path) = path.canonicalize() else {
            continue;
        };
        if visited.insert(path.clone())
            && let Some(text) = read_script(&path)
        {
            let directories = list_search_directories(&path, &text);
            for (number, line) in list_code_lines(&text) {
                let scripts = find_called_scripts(line, &directories);
                if scripts.is_empty() && find_sourced_word(line).is_some_and(|it| it.contains('$'))
                {
                    notes.push(describe_unresolved_source(&path, number));
                }
                queue.extend(scripts);
            }
            notes.extend(describe_conflict(&path, &text));
            notes.extend(describe_own_request(&path, &text).filter(|_| hooks == Hooks::Installed));
        }
    }
    notes
}

pub fn list_directory(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns the absolute paths in a line of a script, or in a scheduler's setting.
pub fn find_absolute_paths(line: &str) -> impl Iterator<Item = PathBuf> {
    let is_separator =
        |character: char| character.is_whitespace() || "\"'`;,=()[]|&<>*".contains(character);
    let words = line
        .split(is_separator)
        .map(|word| word.split_once("@/").map_or(word, |(user, _)| &word[user.len() + 1..]));
    words.filter(|word| word.starts_with('/')).map(PathBuf::from)
}

/// Returns `None` for anything but a text file of up to [`MAX_SCRIPT_BYTES`].
fn read_script(path: &Path) -> Option<String> {
    let bytes = path.is_file().then(|| files::read(path, MAX_SCRIPT_BYTES, None).ok()?)??;
    (!bytes.contains(&0)).then(|| String::from_utf8_lossy(&bytes).into_owned())
}

fn is_job_profile(path: &Path) -> bool {
    read_script(path)
        .is_some_and(|text| ["JOB_ID", "PBS_", "SGE_"].iter().any(|name| text.contains(name)))
}

/// Returns the lines without their comments, with their line numbers, except the exempt ones.
fn list_code_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = (1..).zip(text.lines().map(str::trim));
    lines
        .filter(|(_, line)| !line.starts_with('#') && !line.contains(KEEP_COMMENT))
        .map(|(number, line)| (number, strip_comment(line)))
}

fn strip_comment(line: &str) -> &str {
    let mut open_quote = None;
    for (index, character) in line.char_indices() {
        match (open_quote, character) {
            (None, '"' | '\'') => open_quote = Some(character),
            (None, '#') if line[..index].ends_with(char::is_whitespace) => return &line[..index],
            (Some(quote), _) if quote == character => open_quote = None,
            _ => {}
        }
    }
    line
}

/// Returns the directories for which a variable in the script at `path` may stand.
fn list_search_directories(path: &Path, text: &str) -> BTreeSet<PathBuf> {
    let named = list_code_lines(text).flat_map(|(_, line)| find_absolute_paths(line));
    let directories = named.chain(path.parent().map(PathBuf::from));
    let directories = directories.chain(std::env::var_os("SGE_ROOT").map(PathBuf::from));
    directories.filter(|path| path.is_dir()).take(MAX_DIRECTORY_COUNT).collect()
}

/// Returns the word after `.` or `source`.
fn find_sourced_word(line: &str) -> Option<&str> {
    line.split(['&', '|', ';']).find_map(|command| {
        let mut words = command.split_whitespace().skip_while(|it| matches!(*it, "then" | "do"));
        matches!(words.next()?, "." | "source").then(|| words.next())?
    })
}

/// Returns the files that `line` may run or source. A log file that it names is neither.
fn find_called_scripts(line: &str, directories: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    // `$HERE/lib.sh` and `"$(dirname "$0")/lib.sh"` are sought in each of `directories`.
    let tails = line.split('$').skip(1).filter_map(|after_variable| {
        let start = after_variable.find('}').unwrap_or(0);
        let (_, tail) = after_variable[start..].split_whitespace().next()?.split_once('/')?;
        tail.split(['"', '\'', ';', ')', '`']).next().filter(|tail| !tail.is_empty())
    });
    let in_directories = tails.flat_map(|tail| directories.iter().map(move |it| it.join(tail)));

    let is_sourced = find_sourced_word(line).is_some();
    let mut scripts = Vec::new();
    for path in find_absolute_paths(line).chain(in_directories) {
        let Ok(metadata) = path.metadata() else { continue };
        if path.extension().is_some_and(|extension| extension == "d") {
            scripts.extend(list_directory(&path));
        } else if metadata.is_file()
            && (is_sourced
                || metadata.mode() & 0o111 != 0
                || read_script(&path).is_some_and(|text| text.starts_with("#!")))
        {
            scripts.push(path);
        }
    }
    scripts
}

/// Returns the first lines of `text` that `is_match` selects, with their numbers.
fn quote_lines(text: &str, is_match: impl Fn(&str) -> bool) -> Option<String> {
    let lines = list_code_lines(text).filter(|(_, line)| is_match(line)).take(MAX_LINES_SHOWN);
    let lines = lines.map(|(number, line)| format!("line {number}: {:.100}", printable(line)));
    Some(joined(lines, "; ")).filter(|lines| !lines.is_empty())
}

fn describe_conflict(path: &Path, text: &str) -> Option<Note> {
    let lines = quote_lines(text, |line| {
        DEVICE_VARIABLES.iter().any(|variable| assigns_variable(line, variable))
            || names_gpu_lock(line)
    })?;
    let text = format!(
        "{} assigns GPUs itself, so jobs would lose theirs or share one ({lines}).",
        printable(&path.to_string_lossy()),
    );
    let fix = format!(
        "remove those lines, the code that picks the GPUs and the epilogue's code that unlocks \
         them; if a line assigns no GPU to a job, end it with: # {KEEP_COMMENT}"
    );
    Some(Note::new(Level::Problem, "site_assigns_gpus", text).fix(fix))
}

fn describe_own_request(path: &Path, text: &str) -> Option<Note> {
    let lines = quote_lines(text, |line| line.contains("gpu-prolog") && line.contains("--gpus"))?;
    let text = format!(
        "{} gives gpu-prolog a number of GPUs ({lines}), but after `setup` each job gets the \
         number that it requested.",
        printable(&path.to_string_lossy()),
    );
    let fix =
        "remove that call and have jobs request their GPUs, or keep it and do without `setup`";
    Some(Note::new(Level::Problem, "site_assigns_gpus", text).fix(fix))
}

fn describe_unresolved_source(path: &Path, line_number: usize) -> Note {
    let text = format!(
        "{} sources a file in line {line_number} that could not be found. Check that it assigns no GPUs.",
        printable(&path.to_string_lossy())
    );
    Note::new(Level::Note, "site_script_unread", text)
}

/// Returns true if `line` gives `variable` a value in sh, csh, Python or Perl, or prints such a line.
fn assigns_variable(line: &str, variable: &str) -> bool {
    line.match_indices(variable).any(|(index, _)| {
        let (before, after) = (&line[..index], &line[index + variable.len()..]);
        let is_name = !before
            .ends_with(|character: char| character.is_alphanumeric() || "_$^".contains(character));
        if !is_name || before.ends_with("${") {
            return false;
        }
        if before.trim_end().ends_with("setenv") || before.contains("%s=") {
            return after.starts_with(char::is_whitespace);
        }
        let after_subscript = after.trim_start_matches(['"', '\'', ']', '}']);
        let operator = if after_subscript == after { after } else { after_subscript.trim_start() };
        // A line that logs the variable gives it its own value.
        operator.strip_prefix('=').is_some_and(|value| {
            !value.starts_with('=')
                && !value.trim_start_matches(['"', '$', '{']).starts_with(variable)
        })
    })
}

/// Returns true if `line` has a name such as `/tmp/lock-gpu$id` or `gpu_lock_dir`.
fn names_gpu_lock(line: &str) -> bool {
    let is_lock_name = |name: &str| {
        let mut words = name.split(|character: char| !character.is_ascii_alphabetic());
        !name.starts_with('-')
            && words.clone().any(|word| matches!(word, "gpu" | "gpus" | "nvidia"))
            && words.any(|word| matches!(word, "lock" | "locks" | "lockdir" | "lockfile"))
    };
    let line = line.to_ascii_lowercase();
    // A script may use flock to serialise work that assigns nothing.
    !line.contains("flock") && line.split_whitespace().any(is_lock_name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_that_assign_gpus_are_conflicts() {
        for (line, expected) in [
            ("export CUDA_VISIBLE_DEVICES=$id", true),
            ("echo CUDA_VISIBLE_DEVICES=\"$ids\" >> $SGE_JOB_SPOOL_DIR/environment", true),
            ("\tsetenv CUDA_VISIBLE_DEVICES `cat $file`\r", true),
            ("os.environ['CUDA_VISIBLE_DEVICES'] = ids", true),
            ("$ENV{CUDA_VISIBLE_DEVICES} = $ids;", true),
            ("lockfile=/tmp/lock-gpu$device_id", true),
            ("if mkdir /var/lock/GPU/$n; then", true),
            ("printf '%s=%s\\n' CUDA_VISIBLE_DEVICES \"$ids\" >>$spool/environment", true),
            ("echo 'job #1' && mkdir /tmp/lock-gpu0", true),
            ("true # mkdir /tmp/lock-gpu0", false),
            ("gpus=$(sed -n \"s/^CUDA_VISIBLE_DEVICES=//p\" environment)", false),
            ("eval \"$(gpu-prolog sge)\"", false),
            ("  # export CUDA_VISIBLE_DEVICES=0", false),
            ("export CUDA_VISIBLE_DEVICES=0 # gpu-hooks: keep", false),
            ("logger \"CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES}\"", false),
            ("[ \"$CUDA_VISIBLE_DEVICES\" = '' ] || [ \"${CUDA_VISIBLE_DEVICES}\" = 0 ]", false),
            ("if os.environ['CUDA_VISIBLE_DEVICES'] == '':", false),
            ("export APPTAINERENV_CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES", false),
            ("nvidia-smi --lock-gpu-clocks=1400 > /var/log/gpu-clocks", false),
            ("flock /run/gpu-stats.lock collect-stats", false),
        ] {
            let conflict = describe_conflict(Path::new("/a"), line);
            assert_eq!(conflict.is_some(), expected, "{line}");
        }
    }

    #[test]
    fn a_script_is_followed_through_a_variable_or_reported_as_unread() {
        let directory = tempfile::tempdir().unwrap();
        let (prolog, library) = (directory.path().join("prolog"), directory.path().join("lib.sh"));
        fs::write(&library, "export CUDA_VISIBLE_DEVICES=0").unwrap();
        for (line, expected) in [
            (r#"source "$(dirname "$0")/lib.sh""#, "site_assigns_gpus"),
            (r#"HERE=$(dirname "$0"); . "$HERE/lib.sh""#, "site_assigns_gpus"),
            (". ${0%/*}/lib.sh", "site_assigns_gpus"),
            (". $ELSEWHERE/other.sh", "site_script_unread"),
            ("gpu-prolog --job $JOB_ID --gpus 1", "site_assigns_gpus"),
        ] {
            fs::write(&prolog, line).unwrap();
            let notes = find_conflicts(vec![prolog.clone()], Hooks::Installed);
            assert!(notes.iter().any(|note| note.code == expected), "{line}");
        }
    }

    #[test]
    fn paths_are_found_in_a_queue_setting_with_overrides() {
        let paths = find_absolute_paths("NONE,[@gpu=root@/a/b.sh $job_id],[node1=/c@d]");
        assert_eq!(Vec::from_iter(paths), ["/a/b.sh", "/c@d"].map(PathBuf::from));
    }
}

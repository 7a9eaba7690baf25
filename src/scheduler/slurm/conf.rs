//! slurm.conf and gres.conf as text, only so that `setup` can edit them. No hook reads them.

use std::{
    fmt::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{os::files, setup::script::plain};

const MAX_BYTES: u64 = 64 << 20;
const DEEPEST_INCLUDE: usize = 16;
const COMMENTED_OUT: &str = "#gpu-hooks#";

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    /// Without our lines, and with those that we have commented out.
    Sites,
    AsItIs,
}

/// One line, with those that continue it.
#[derive(Clone)]
pub struct Line {
    pub file: PathBuf,
    /// Each with its number, counted from 1.
    texts: Vec<(usize, String)>,
    /// A value keeps its quotes.
    pub pairs: Vec<(String, String)>,
}

impl Line {
    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.pairs.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(key))?;
        Some(value.trim_matches('"'))
    }

    pub fn starts_with(&self, key: &str) -> bool {
        self.pairs.first().is_some_and(|(name, _)| name.eq_ignore_ascii_case(key))
    }
}

pub fn text_of(pairs: &[(String, String)]) -> String {
    pairs.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

#[derive(Default)]
pub struct Conf {
    /// In the order that Slurm reads them.
    pub lines: Vec<Line>,
    pub files: Vec<PathBuf>,
}

impl Conf {
    /// A missing `path` has no lines.
    pub fn read(path: &Path, version: Version, cluster: &str) -> Result<Self> {
        let mut conf = Self::default();
        if path.exists() {
            conf.include(path, path.parent().unwrap_or(path), version, cluster, 0)?;
        }
        Ok(conf)
    }

    /// Slurm looks for a relative include beside the main file, at any depth.
    fn include(
        &mut self,
        path: &Path,
        folder: &Path,
        version: Version,
        cluster: &str,
        depth: usize,
    ) -> Result<()> {
        ensure!(depth <= DEEPEST_INCLUDE, "{} includes itself", path.display());
        let text = files::read_text(path, MAX_BYTES, None)?;
        self.files.push(path.to_owned());
        if version == Version::Sites {
            check_markers(path, &text)?;
        }
        let (mut texts, mut joined) = (Vec::new(), String::new());
        for (number, physical) in (1..).zip(physical_lines(&text, version)) {
            texts.push((number, physical.to_owned()));
            let code = without_comment(physical).trim_end();
            joined += code.strip_suffix('\\').unwrap_or(code);
            if code.ends_with('\\') {
                continue;
            }
            let (texts, line) = (std::mem::take(&mut texts), std::mem::take(&mut joined));
            match line.trim().split_once(char::is_whitespace) {
                Some((word, name)) if word.eq_ignore_ascii_case("include") => {
                    let name = name
                        .trim()
                        .replace("%c", &self.last("ClusterName").unwrap_or(cluster).to_lowercase());
                    self.include(&folder.join(&name), folder, version, cluster, depth + 1)
                        .with_context(|| format!("{} includes {name}", path.display()))?;
                }
                _ => self.lines.push(Line { file: path.to_owned(), texts, pairs: pairs(&line) }),
            }
        }
        Ok(())
    }

    pub fn all(&self, key: &str) -> Vec<&str> {
        self.lines
            .iter()
            .filter_map(|line| line.get(key))
            .filter(|value| !value.is_empty())
            .collect()
    }

    pub fn last(&self, key: &str) -> Option<&str> {
        self.all(key).pop()
    }
}

/// Fails unless the begin and end markers alternate. The site's lines after an unmatched one would be
/// taken for ours.
fn check_markers(path: &Path, text: &str) -> Result<()> {
    let lines = (1..).zip(text.lines());
    let markers = Vec::from_iter(
        lines.filter(|(_, line)| is_marker(line, "begin") || is_marker(line, "end")),
    );
    for pair in markers.chunks(2) {
        ensure!(
            matches!(pair, [(_, begin), (_, end)] if is_marker(begin, "begin") && is_marker(end, "end")),
            "{}, line {}: this gpu-hooks marker is unmatched; delete it and our lines beside it",
            path.display(),
            pair[0].0
        );
    }
    Ok(())
}

/// As `site_lines` in the script gives them.
fn physical_lines(text: &str, version: Version) -> Vec<&str> {
    let (mut lines, mut is_ours) = (Vec::new(), false);
    for line in text.split_terminator('\n') {
        is_ours |= version == Version::Sites && is_marker(line, "begin");
        match version {
            _ if is_ours => is_ours = !is_marker(line, "end"),
            Version::Sites => {
                lines.push(uncomment_site_line(line).unwrap_or(line));
            }
            Version::AsItIs => lines.push(line),
        }
    }
    lines
}

/// Returns the site's line that `line` has after [`COMMENTED_OUT`], into which an editor may have put spaces.
pub fn uncomment_site_line(line: &str) -> Option<&str> {
    ["#", "gpu-hooks", "#"]
        .iter()
        .try_fold(line, |rest, word| rest.trim_start_matches([' ', '\t']).strip_prefix(word))
}

/// Returns true for `# gpu-hooks WORD`, which a checksum may follow.
pub fn is_marker(line: &str, word: &str) -> bool {
    let comment = line.trim().strip_prefix('#').unwrap_or("").to_ascii_lowercase();
    let words =
        comment.trim_end_matches(|character: char| character.is_ascii_digit()).split_whitespace();
    words.eq(["gpu-hooks", word])
}

fn without_comment(line: &str) -> &str {
    let mut marks = line.match_indices('#').map(|(at, _)| at);
    marks.find(|at| !line[..*at].ends_with('\\')).map_or(line, |at| &line[..at])
}

fn pairs(line: &str) -> Vec<(String, String)> {
    let (mut pairs, mut rest) = (Vec::new(), line);
    while let Some((key, after)) = rest.split_once('=') {
        let after = after.trim_start();
        let end = match after.strip_prefix('"') {
            Some(quoted) => quoted.find('"').map(|at| at + 2),
            None => after.find(char::is_whitespace),
        };
        let (value, after) = after.split_at(end.unwrap_or(after.len()));
        pairs.push((key.trim().to_owned(), value.to_owned()));
        rest = after;
    }
    pairs
}

/// Changes to the site's version of some files.
#[derive(Default)]
pub struct Edits(Vec<Edit>);

struct Edit {
    file: PathBuf,
    /// None, for lines that go at the end.
    old: Vec<(usize, String)>,
    new: Vec<String>,
}

impl Edits {
    pub fn replace(&mut self, line: &Line, new: Vec<String>) {
        self.0.push(Edit { file: line.file.clone(), old: line.texts.clone(), new });
    }

    pub fn append(&mut self, file: &Path, new: Vec<String>) {
        if !new.is_empty() {
            self.0.push(Edit { file: file.to_owned(), old: Vec::new(), new });
        }
    }

    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().map(|edit| edit.file.clone())
    }

    /// For `edited` in the script.
    pub fn table(&self) -> Result<String> {
        let mut table = String::new();
        for Edit { file, old, new } in &self.0 {
            let (file, last) =
                (file.to_string_lossy(), old.last().map_or(0, |(number, _)| *number));
            let file = plain(&file)?;
            old.iter()
                .try_for_each(|(number, text)| writeln!(table, "{file} {number} - {text}"))?;
            new.iter().try_for_each(|text| writeln!(table, "{file} {last} + {text}"))?;
        }
        Ok(table)
    }

    /// For people. The marks let the node's part find the site's own scripts.
    pub fn snippet(&self) -> Result<String> {
        let mut text = String::new();
        for Edit { file, old, new } in &self.0 {
            let place = match &old[..] {
                [] => "At the end".to_owned(),
                [(only, _)] => format!("In place of line {only}"),
                [(first, _), .., (last, _)] => format!("In place of lines {first}-{last}"),
            };
            writeln!(text, "# {place} of {}:", file.display())?;
            old.iter().try_for_each(|(_, line)| writeln!(text, "{COMMENTED_OUT}{line}"))?;
            if !new.is_empty() {
                writeln!(text, "# gpu-hooks begin\n{}\n# gpu-hooks end", new.join("\n"))?;
            }
            text += "\n";
        }
        Ok(text)
    }
}

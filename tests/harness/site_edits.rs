//! A property of `setup` and its undo: whatever people and editors do to a site's file, no line of the
//! site's is lost.

use fastrand::Rng;

use super::{Node, Run, get_numeric_setting};

pub struct SiteFile<'a> {
    pub node: &'a Node,
    /// Relative to the node's directory.
    pub path: &'a str,
    /// Returns a valid line of the site's that is unique to this number.
    pub make_line: fn(usize) -> String,
    /// Prints the script again, and runs it with this argument.
    pub run_setup: &'a dyn Fn(&str) -> Run,
}

impl SiteFile<'_> {
    /// The file must not have our lines yet. `EDIT_ROUNDS` and `EDIT_SEED` make another run.
    pub fn assert_no_edit_loses_a_line(&self) {
        let original = self.node.read(self.path);
        (self.run_setup)("apply").ok();
        let wired = self.node.read(self.path);
        assert!(wired.contains("# gpu-hooks end"), "{wired}");

        let first_seed = get_numeric_setting("EDIT_SEED", 0);
        let seeds = first_seed..first_seed + get_numeric_setting("EDIT_ROUNDS", 30);
        let results = seeds.map(|seed| self.check_round(seed, &original, &wired));
        let results: Vec<bool> = results.collect();
        assert!(results.contains(&true) && results.contains(&false), "{results:?}");
        self.node.write(self.path, &wired);
    }

    /// Returns true if the script accepted the edited file.
    fn check_round(&self, seed: u64, original: &str, wired: &str) -> bool {
        let random = &mut Rng::with_seed(seed);
        let mut site_lines: Vec<String> = original.lines().map(str::to_owned).collect();
        let mut lines: Vec<String> = wired.lines().map(str::to_owned).collect();
        for number in 0..random.usize(1..=3) {
            site_lines.extend(self.edit_lines(&mut lines, number, random));
        }
        let line_ending = random.choice(["\n", "\n", "\r\n"]).unwrap();
        let edited = lines.join(line_ending) + if random.u8(..4) == 0 { "" } else { line_ending };
        self.node.write(self.path, &edited);

        let action = random.choice(["apply", "undo"]).unwrap();
        let run = (self.run_setup)(action);
        let result = self.node.read(self.path);
        let context =
            format!("EDIT_SEED={seed}, {action}: {}\n{edited}\n---\n{result}", run.text());
        if run.code != 0 {
            assert!(result == edited && run.text().contains("marker"), "{context}");
            return false;
        }
        let uncommented = result.replace("#gpu-hooks#", "");
        let is_kept = |line: &String| uncommented.lines().any(|it| it.trim() == line.trim());
        assert!(site_lines.iter().all(is_kept), "{context}");
        assert!(
            action != "undo" || !result.replace(self.node.dir(), "").contains("gpu-hooks"),
            "{context}"
        );
        assert!(
            action != "undo" || !result.contains(&format!("{}/etc/", self.node.dir())),
            "{context}"
        );
        true
    }

    /// Makes one edit. Returns the site's line, if it adds one.
    fn edit_lines(
        &self,
        lines: &mut Vec<String>,
        number: usize,
        random: &mut Rng,
    ) -> Option<String> {
        let is_marker = |index: &usize| lines[*index].contains("# gpu-hooks ");
        let markers: Vec<usize> = (0..lines.len()).filter(is_marker).collect();
        let marker = random.choice(markers)?;
        let index = if random.bool() { marker } else { random.usize(..lines.len()) };
        match random.u8(..10) {
            0 => lines[index].push(' '),
            1 => lines[index].insert(0, '\t'),
            2 => drop(lines.remove(marker)),
            3 => lines.insert(index, lines[marker].clone()),
            4 => {
                let line = lines.remove(marker);
                lines.insert(random.usize(..=lines.len()), line);
            }
            8 => lines.iter_mut().for_each(|line| *line = line.replace("#gpu", "# gpu")),
            9 => lines.retain(|line| !line.contains("# gpu-hooks ")),
            kind => {
                let line =
                    if kind == 5 { format!("# note {number}") } else { (self.make_line)(number) };
                lines.insert(index + random.usize(..=1), line.clone());
                return Some(line);
            }
        }
        None
    }
}

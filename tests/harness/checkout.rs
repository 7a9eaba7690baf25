//! Files of the checkout that tests read.

use std::{fs, path::PathBuf};

pub fn in_checkout(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The first fenced block of the README that holds `words`.
pub fn readme_block(words: &str) -> String {
    let readme = fs::read_to_string(in_checkout("README.md")).unwrap();
    let block = readme.split("```").skip(1).step_by(2).find(|block| block.contains(words));
    block
        .unwrap_or_else(|| panic!("the README has no block with {words:?}"))
        .split_once('\n')
        .unwrap()
        .1
        .to_owned()
}

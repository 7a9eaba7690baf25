//! Reading the XML that qstat, qhost and nvidia-smi print.

use anyhow::{Context, Result};
use roxmltree::{Document, Node, ParsingOptions};

/// They copy a job's variables and names through, with characters that XML forbids.
pub fn cleaned(text: &str) -> String {
    text.replace(
        |c: char| (c.is_control() && c != '\n') || matches!(c, '\u{fffe}' | '\u{ffff}'),
        " ",
    )
    // With `schedd_job_info`, Grid Engine 8.1.9 writes an element of this name.
    .replace("job ids>", "job_ids>")
}

pub fn parse(cleaned: &str) -> Result<Document<'_>> {
    Document::parse_with_options(cleaned, ParsingOptions { allow_dtd: true, ..Default::default() })
        .context("its output is not XML")
}

pub fn child<'a, 'i>(node: Node<'a, 'i>, name: &str) -> Option<Node<'a, 'i>> {
    node.children().find(|child| child.has_tag_name(name))
}

/// The elements of the list called `name`.
pub fn items<'a, 'i>(
    node: Node<'a, 'i>,
    name: &str,
) -> impl Iterator<Item = Node<'a, 'i>> + use<'a, 'i> {
    child(node, name).into_iter().flat_map(|list| list.children()).filter(Node::is_element)
}

pub fn text<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    child(node, name)?.text().map(str::trim)
}

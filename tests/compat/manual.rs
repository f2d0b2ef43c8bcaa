//! Reads the names that the earlier release's manual shows.

use std::{collections::BTreeSet, fs};

use crate::release::old_folder;

/// The text of the README and of every page under `docs`.
pub(crate) struct Manual(String);

impl Manual {
    pub(crate) fn of_old_release() -> Self {
        let docs = fs::read_dir(old_folder().join("docs")).expect("list the old release's docs");
        let files = docs.map(|entry| entry.expect("list the old release's docs").path());
        let pages = files.filter(|path| path.extension().is_some_and(|it| it == "md"));
        let pages = pages.chain([old_folder().join("README.md")]);
        Self(pages.map(|page| fs::read_to_string(page).expect("read a page") + "\n").collect())
    }

    /// Every word that looks like a flag, including those of other programs.
    pub(crate) fn flags(&self) -> BTreeSet<&str> {
        flags_in(&self.0)
    }

    /// Everything that looks like the path of a URL, including the paths of files.
    pub(crate) fn paths(&self) -> BTreeSet<&str> {
        let is_plain = |it: &&str| it.chars().all(|c| c == '/' || c.is_ascii_alphanumeric());
        self.code_spans().filter(|it| it.starts_with('/')).filter(is_plain).collect()
    }

    /// Whether `name` appears as code anywhere.
    pub(crate) fn mentions(&self, name: &str) -> bool {
        self.code_spans().any(|it| it == name)
    }

    /// The first column of the tables of metrics. A name may lack its prefix.
    pub(crate) fn metrics(&self) -> BTreeSet<&str> {
        let is_metric =
            |row: &Vec<&str>| matches!(row[..], [_, "counter" | "gauge" | "histogram", ..]);
        let rows = self.0.lines().map(cells).filter(is_metric);
        rows.flat_map(|row| code_spans(row[0])).map(|it| it.trim_start_matches('~')).collect()
    }

    /// The keys in the first column of the tables whose first heading is "Field".
    pub(crate) fn json_keys(&self) -> BTreeSet<&str> {
        let tables = self.0.split("\n\n").filter(|block| block.starts_with("| Field |"));
        let first_cells = tables.flat_map(str::lines).filter_map(|it| cells(it).first().copied());
        let keys = first_cells.flat_map(code_spans).flat_map(|path| path.split('.'));
        keys.map(|key| key.trim_end_matches("[]")).collect()
    }

    fn code_spans(&self) -> impl Iterator<Item = &str> {
        self.0.lines().flat_map(code_spans)
    }
}

/// The words of `text` that look like a long or a short flag.
pub(crate) fn flags_in(text: &str) -> BTreeSet<&str> {
    let is_flag = |word: &&str| match word.as_bytes() {
        [b'-', letter] | [b'-', b'-', letter, ..] => letter.is_ascii_alphabetic(),
        _ => false,
    };
    text.split(|c: char| c != '-' && !c.is_ascii_alphanumeric()).filter(is_flag).collect()
}

fn code_spans(line: &str) -> impl Iterator<Item = &str> {
    line.split('`').skip(1).step_by(2)
}

/// The cells of a table's row. Any other line has none.
fn cells(line: &str) -> Vec<&str> {
    line.strip_prefix('|').into_iter().flat_map(|row| row.split('|')).map(str::trim).collect()
}

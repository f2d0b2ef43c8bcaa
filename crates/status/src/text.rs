//! Lines of text for a terminal.

use std::fmt::Display;

/// An answer that can be printed for a person.
pub trait ToText {
    /// Returns complete lines, with ANSI colours if `coloured` is set.
    fn to_text(&self, coloured: bool) -> String;
}

/// How a piece of text looks. The values are ANSI's codes.
#[derive(Clone, Copy, Debug)]
pub enum Style {
    /// The terminal's default.
    Plain = 0,
    /// A heading.
    Bold = 1,
    /// Something that is not in use.
    Faint = 2,
    /// Red.
    Bad = 31,
    /// Green.
    Good = 32,
    /// Yellow.
    Warning = 33,
}

impl Style {
    /// Makes `text` [`printable`], and gives it this style if `coloured` is set.
    pub fn paint(self, text: impl Display, coloured: bool) -> String {
        let text = printable(text);
        if coloured { format!("\x1b[{}m{text}\x1b[0m", self as u8) } else { text }
    }
}

/// Names come from the cluster and from other programs, and must not control the terminal.
pub fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, "\u{fffd}")
}

/// Rows that have a label and a value.
pub(crate) struct Table {
    pub(crate) text: String,
    coloured: bool,
}

impl Table {
    pub(crate) fn new(coloured: bool) -> Self {
        Self { text: String::new(), coloured }
    }

    pub(crate) fn row(&mut self, label: &str, style: Style, value: impl Display) {
        self.text += &format!("{:<14} {}\n", printable(label), style.paint(value, self.coloured));
    }

    /// Adds an empty line, except at the top.
    pub(crate) fn gap(&mut self) {
        if !self.text.is_empty() {
            self.text.push('\n');
        }
    }
}

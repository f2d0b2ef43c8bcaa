//! Standard output, for the commands that print an answer and exit.

use std::env;
use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::Context;
use serde::Serialize;
use sluice_config::Format;
use sluice_status::ToText;

pub(crate) fn print_answer(
    answer: &(impl Serialize + ToText),
    format: Format,
) -> anyhow::Result<()> {
    print(match format {
        Format::Text => answer.to_text(is_coloured()),
        Format::Json => serde_json::to_string_pretty(answer)? + "\n",
    })
}

fn is_coloured() -> bool {
    io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
}

pub(crate) fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    print_with(|out| out.write_all(text.as_ref()))
}

/// A reader that stops early, such as `head`, is no error.
pub(crate) fn print_with(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write to standard output"),
    }
}

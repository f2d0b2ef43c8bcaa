//! Lines that wait for standard error, so that no thread but the writer's waits for its reader.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::mem;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use parking_lot::{Condvar, Mutex};
use tracing::warn;

/// Several thousand lines, so that a burst loses none while the reader keeps up on average.
const CAPACITY_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct LogQueue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Box<[u8]>>,
    bytes: usize,
    /// Whether the writer holds lines that it has taken out.
    is_writing: bool,
    /// Lines that were dropped to make room, and that the log has not mentioned yet.
    unreported: u64,
    /// Lines that were dropped to make room, or whose write failed.
    dropped: u64,
}

impl LogQueue {
    /// The oldest lines make room, because the last ones say why a process has ended.
    fn push(&self, line: &[u8]) {
        let mut state = self.state.lock();
        state.bytes += line.len();
        while state.bytes > CAPACITY_BYTES
            && let Some(oldest) = state.lines.pop_front()
        {
            state.bytes -= oldest.len();
            state.unreported += 1;
            state.dropped += 1;
        }
        state.lines.push_back(line.into());
        self.changed.notify_all();
    }

    pub(super) fn dropped(&self) -> u64 {
        self.state.lock().dropped
    }

    /// Waits until every line is written, but no longer than `limit`.
    pub(super) fn wait_until_written(&self, limit: Duration) {
        let is_busy = |state: &mut State| state.is_writing || !state.lines.is_empty();
        self.changed.wait_while_for(&mut self.state.lock(), is_busy, limit);
    }

    /// The work of the writer's thread.
    pub(super) fn write_to(&self, output: &File) -> ! {
        loop {
            let (lines, unreported) = self.take();
            if unreported > 0 {
                warn!(
                    "{unreported} log lines were dropped, because standard error was not read in \
                     time; check the program that collects the log"
                );
            }
            // One write for each line, so that those of other writers to a pipe fall between lines.
            let failed = lines.iter().filter(|line| write_line(output, line).is_err()).count();
            let mut state = self.state.lock();
            state.dropped += failed as u64;
            state.is_writing = false;
            self.changed.notify_all();
        }
    }

    fn take(&self) -> (VecDeque<Box<[u8]>>, u64) {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| state.lines.is_empty());
        state.is_writing = true;
        state.bytes = 0;
        (mem::take(&mut state.lines), mem::take(&mut state.unreported))
    }
}

/// Each write must be one whole line, as those of tracing's formatter are.
impl Write for &LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_line(mut output: &File, mut line: &[u8]) -> io::Result<()> {
    while !line.is_empty() {
        match output.write(line) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => line = &line[written..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            // Any process that shares the pipe can make it non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                _ = poll(&mut [PollFd::new(output.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

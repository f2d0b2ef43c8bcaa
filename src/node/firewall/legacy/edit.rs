//! Changes a table of the older iptables, which can only be replaced as a whole.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::{env, io};

use nix::fcntl::{Flock, FlockArg};
use nix::libc;
use sluice_netfilter::xtables::{self, BuiltIn, Chains, Edit};
use socket2::{Socket, Type};

use super::table::{Chain, Encoded, Table};
use super::{DROP, ENTRIES_START, INFO_VALID_HOOKS, Legacy, NAME_ROOM, field, request};
use crate::node::firewall::Removal;
use crate::node::firewall::iptables::Updated;

const SET_REPLACE: libc::c_int = 64;
const SET_ADD_COUNTERS: libc::c_int = 65;
/// A rule's packets and bytes.
type Counters = [u8; 16];

impl Legacy {
    /// The chains that are not built in.
    pub(in crate::node::firewall) fn chains(&self, table: &str) -> io::Result<Vec<String>> {
        let Some(read) = self.read(table)? else { return Ok(Vec::new()) };
        let chains = self.decode(&read)?.chains.into_iter().filter(|it| !it.is_built_in());
        Ok(chains.filter_map(|it| str::from_utf8(it.name).ok()).map(str::to_owned).collect())
    }

    pub(in crate::node::firewall) fn remove(
        &self,
        name: &str,
        removal: Removal,
        chains: &[&str],
    ) -> io::Result<()> {
        let _lock = lock()?;
        let Some(read) = self.read(name)? else { return Ok(()) };
        let mut table = self.decode(&read)?;
        let chains = HashSet::<&[u8]>::from_iter(chains.iter().map(|it| it.as_bytes()));
        let is_named = |chain: &Chain<'_>| chains.contains(chain.name);
        match removal {
            Removal::Delete => table.chains.retain(|it| !is_named(it)),
            Removal::Flush => {
                table.chains.iter_mut().filter(|it| is_named(it)).for_each(|it| it.rules.clear());
            }
        }
        self.replace(name, &read[0], &table)
    }

    pub(in crate::node::firewall) fn update(
        &self,
        name: &str,
        chains: &[&'static str],
        plan: impl Fn(&Chains) -> Vec<Edit>,
    ) -> io::Result<Updated> {
        // Some programs fail if the lock is taken, so it is taken only when there is something to
        // write. The table is then read again.
        let mut held = None;
        loop {
            let Some(read) = self.read(name)? else { return Ok(Updated::default()) };
            let mut table = self.decode(&read)?;
            let edits = plan(&self.named_chains(&table, chains)?);
            if !edits.is_empty() {
                if held.is_none() {
                    held = Some(lock()?);
                    continue;
                }
                edits.iter().try_for_each(|edit| self.apply(&mut table, edit))?;
                self.replace(name, &read[0], &table)?;
            }
            return Ok(Updated { edits, rules_read: table.entries_read });
        }
    }

    fn named_chains(&self, table: &Table<'_>, names: &[&'static str]) -> io::Result<Chains> {
        let found = names.iter().filter_map(|&name| Some((name, table.position(name)?)));
        let read = |(name, position): (_, usize)| {
            let Chain { rules, end, .. } = &table.chains[position];
            let rules = rules.iter().map(|it| self.rule(it)).collect::<io::Result<_>>()?;
            Ok((name, xtables::Chain { drops: self.verdict(&end.bytes)? == Some(DROP), rules }))
        };
        found.map(read).collect()
    }

    fn apply(&self, table: &mut Table<'_>, edit: &Edit) -> io::Result<()> {
        let built_in =
            |chain: BuiltIn| table.position(chain.name()).ok_or(io::ErrorKind::InvalidData);
        match *edit {
            Edit::SetAccepts(name, ref accepts) => {
                self.ensure_chain(table, name).rules =
                    accepts.iter().map(|it| self.accept(it)).collect();
            }
            Edit::SetTarget(name, ref target) => {
                self.ensure_chain(table, name).rules = vec![self.target(target)];
            }
            Edit::DeleteChain(name) => table.chains.retain(|it| it.name != name.as_bytes()),
            Edit::AddJump { from, position, to, ref conditions } => {
                let from = built_in(from)?;
                table.chains[from].rules.insert(position, self.jump(conditions, to));
            }
            Edit::DeleteRule(chain, position) => {
                let chain = built_in(chain)?;
                table.chains[chain].rules.remove(position);
            }
        }
        Ok(())
    }

    fn ensure_chain<'a, 'b>(
        &self,
        table: &'a mut Table<'b>,
        name: &'static str,
    ) -> &'a mut Chain<'b> {
        let position = table.position(name).unwrap_or_else(|| {
            // iptables keeps the chains in the order of their names.
            let is_before = |it: &Chain<'_>| it.is_built_in() || it.name < name.as_bytes();
            let position = table.chains.iter().rposition(is_before).map_or(0, |it| it + 1);
            table.chains.insert(position, self.empty_chain(name));
            position
        });
        &mut table.chains[position]
    }

    /// The rules that were read keep their counters.
    fn replace(&self, name: &str, info: &[u8], table: &Table<'_>) -> io::Result<()> {
        let Encoded { entries, origins, hooks, underflows } = self.encode(table)?;
        let count = origins.len() as u32;

        // `struct ipt_replace`.
        let mut replacement = request(name, NAME_ROOM);
        replacement.extend(field::<4>(info, INFO_VALID_HOOKS)?);
        let numbers = [count, entries.len() as u32].into_iter().chain(hooks).chain(underflows);
        replacement.extend(numbers.flat_map(u32::to_ne_bytes));
        // The kernel refuses with EAGAIN if the table no longer has this many rules.
        replacement.extend((table.entries_read as u32).to_ne_bytes());
        let mut counters = vec![Counters::default(); table.entries_read];
        replacement.extend(counters.as_mut_ptr().expose_provenance().to_ne_bytes());
        replacement.resize(replacement.len().next_multiple_of(align_of::<u64>()), 0);
        replacement.extend(entries);
        self.tell(SET_REPLACE, &replacement, &mut counters)?;

        // `struct xt_counters_info`.
        let mut addition = request(name, NAME_ROOM);
        addition.extend(count.to_ne_bytes());
        addition.resize(ENTRIES_START, 0);
        addition
            .extend(origins.iter().flat_map(|it| it.map(|it| counters[it]).unwrap_or_default()));
        // The rules are in force, whatever becomes of their statistics.
        _ = self.tell(SET_ADD_COUNTERS, &addition, &mut []);
        Ok(())
    }

    /// `_output` is the memory to which `buffer` holds a pointer and a length, if it does.
    #[expect(unsafe_code, reason = "no crate binds the socket options of iptables")]
    fn tell(&self, option: libc::c_int, buffer: &[u8], _output: &mut [Counters]) -> io::Result<()> {
        let socket = Socket::new(self.domain, Type::DGRAM, None)?;
        let length = libc::socklen_t::try_from(buffer.len()).map_err(io::Error::other)?;
        let (socket, start) = (socket.as_raw_fd(), buffer.as_ptr().cast());
        // SAFETY: the kernel reads `length` bytes of `buffer`, and writes only within `_output`.
        let result = unsafe { libc::setsockopt(socket, self.level, option, start, length) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// The lock that iptables programs hold between reading a table and replacing it. Where its file
/// is missing, only the kernel's comparison of the number of rules guards against a lost update.
fn lock() -> io::Result<Option<Flock<File>>> {
    let path = env::var_os("XTABLES_LOCKFILE").unwrap_or_else(|| "/run/xtables.lock".into());
    match File::open(path) {
        Ok(file) => Flock::lock(file, FlockArg::LockExclusiveNonblock)
            .map(Some)
            .map_err(|(_, errno)| io::Error::other(format!("cannot take xtables.lock: {errno}"))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

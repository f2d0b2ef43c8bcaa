//! Finding other programs' chains that drop by default.

use super::batch::{CHAIN_NAME, TABLE};
use super::{Connection, Request, SUBSYSTEM};
use crate::Error;
use crate::wire::Header;

const HOOK: u16 = 4;
const HOOK_NUMBER: u16 = 1;
const POLICY: u16 = 5;
const DROP: u32 = 0;
const INPUT: u32 = 1;
const FORWARD: u32 = 2;

impl Connection {
    /// The input and forward chains whose policy is to drop, each as `nft` names it.
    pub fn dropping_chains(&mut self) -> Result<Vec<String>, Error> {
        let mut found = Vec::new();
        for (family, family_name) in [(1, "inet"), (2, "ip"), (10, "ip6")] {
            let kind = SUBSYSTEM << 8 | Request::GetChain as u16;
            let header = Header { kind, family, ..Header::default() };
            self.socket.dump(
                "list nftables",
                header,
                |_| {},
                |message| {
                    let chain = message.attributes();
                    let hook = chain.nested(HOOK).and_then(|hook| hook.number(HOOK_NUMBER));
                    if matches!(hook, Some(INPUT | FORWARD)) && chain.number(POLICY) == Some(DROP) {
                        let [table, name] =
                            [TABLE, CHAIN_NAME].map(|it| chain.text(it).unwrap_or("?"));
                        found.push(format!("{family_name} {table} {name}"));
                    }
                    Ok(())
                },
            )?;
        }
        Ok(found)
    }
}

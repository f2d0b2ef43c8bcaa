//! Listing a table's chains without their rules, of which iptables may have a hundred thousand.

use nix::errno::Errno;

use super::batch::{CHAIN_NAME, TABLE};
use super::{Connection, Request, Table};
use crate::Error;
use crate::socket::Dump;

impl Connection {
    /// The names of a table's chains; none if there is no such table. Fails with `EAGAIN` if a
    /// commit interrupts the listing, so a chain that is not named does not exist.
    pub fn chain_names(&mut self, table: Table) -> Result<Vec<String>, Error> {
        let (request, mut names) = ("list the chains", Vec::new());
        let dump = self.socket.dump(
            request,
            Request::GetChain.header(table),
            |_| {},
            |message| {
                let chain = message.attributes();
                if chain.text(TABLE) == Some(table.name) {
                    names.extend(chain.text(CHAIN_NAME).map(str::to_owned));
                }
                Ok(())
            },
        )?;
        match dump {
            Dump::Consistent => Ok(names),
            Dump::Interrupted => {
                Err(Error::Refused { request: request.to_owned(), errno: Errno::EAGAIN })
            }
        }
    }
}

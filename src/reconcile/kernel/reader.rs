//! Reads our tables back. The kernel answers on the thread that asks, and takes no lock that another
//! reader waits for, so several threads share the queries.

use std::num::NonZeroUsize;
use std::{panic, thread};

use parking_lot::Mutex;
use sluice_model::Family;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Connection, Element, Table};
use sluice_rules::{KernelTable, Queries, Query, table};

/// More would only wait for each other to pass their elements on.
const MOST_THREADS: usize = 4;
/// A thread passes on this many elements in one turn.
const ELEMENTS_PER_TURN: usize = 128;

pub(super) struct Reader {
    own: Connection,
    /// One for each further thread.
    others: Vec<Connection>,
}

impl Reader {
    pub(super) fn open() -> Result<Self, Error> {
        let threads = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let others = (1..threads.min(MOST_THREADS)).map(|_| Connection::open());
        Ok(Self { own: Connection::open()?, others: others.collect::<Result<_, _>>()? })
    }

    pub(super) fn read(&mut self, family: Family) -> Result<KernelTable, Error> {
        let Some(found) = self.own.read_table(table(family))? else {
            return Ok(KernelTable::absent(family));
        };
        KernelTable::read(family, found, |queries, each| {
            let (queries, each) = (Mutex::new(queries), Mutex::new(each));
            let work = |connection: &mut _| {
                answer(connection, table(family), &queries, |query, elements| {
                    let each = &mut *each.lock();
                    elements.drain(..).for_each(|element| each(query, element));
                })
            };
            thread::scope(|scope| {
                // Without a further thread it only takes longer.
                let threads = Vec::from_iter(self.others.iter_mut().flat_map(|connection| {
                    thread::Builder::new()
                        .name("read".into())
                        .spawn_scoped(scope, || work(connection))
                }));
                let own = work(&mut self.own);
                let join = |it: thread::ScopedJoinHandle<'_, _>| {
                    it.join().unwrap_or_else(|it| panic::resume_unwind(it))
                };
                threads.into_iter().map(join).fold(own, Result::and)
            })
        })
    }
}

/// Takes queries until there are no more.
fn answer(
    connection: &mut Connection,
    table: Table,
    queries: &Mutex<&mut Queries<'_>>,
    pass_on: impl Fn(&Query, &mut Vec<Element>),
) -> Result<(), Error> {
    let (next, mut elements) = (|| queries.lock().next(), Vec::new());
    while let Some(query) = next() {
        let each = |element| {
            elements.push(element);
            if elements.len() == ELEMENTS_PER_TURN {
                pass_on(&query, &mut elements);
            }
        };
        match query.runs() {
            None => connection.read_elements(table, &query.set(), each)?,
            Some(runs) => connection.look_up_elements(table, &query.set(), runs, each)?,
        }
        pass_on(&query, &mut elements);
    }
    Ok(())
}

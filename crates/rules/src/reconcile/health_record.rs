//! What a table says of the health ports, for a process that has no API objects yet.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU16;

use sluice_model::{Family, Name};
use sluice_netfilter::nft::{Element, TableDump};

use super::kernel_table::KernelTable;
use crate::compile::shared::SharedAddress;
use crate::layout::chain::Chain;
use crate::layout::dispatch::NumberKind;
use crate::layout::key::FrontendKey;
use crate::layout::set::Set;

/// The health checks that the rules of one family were written with. A table of layout 1 has none.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct HealthRecord {
    /// The node's primary address, if there is any check.
    pub primary_ip: Option<IpAddr>,
    /// By Service.
    pub checks: BTreeMap<Name, RecordedCheck>,
}

/// The health check of one Service in one family.
#[derive(Debug, PartialEq, Eq)]
pub struct RecordedCheck {
    /// `spec.healthCheckNodePort`.
    pub port: NonZeroU16,
    /// The ready endpoints on this node.
    pub ready_local: u32,
    /// The addresses of its load balancer.
    pub balancer_ips: BTreeSet<IpAddr>,
}

impl HealthRecord {
    /// `None` if `table` routes nothing. `read` passes on each element of the set that it is given.
    pub fn read<E>(
        family: Family,
        table: &TableDump,
        mut read: impl FnMut(&str, &mut dyn FnMut(Element)) -> Result<(), E>,
    ) -> Result<Option<Self>, E> {
        // The base chains are the last part of a new table to be written.
        let is_hooked =
            table.chains.get(&*Chain::Prerouting.name()).is_some_and(|it| it.is_hooked());
        if table.dormant || !is_hooked {
            return Ok(None);
        }
        let mut found = KernelTable::absent(family);
        let frontends = Set::Numbers(NumberKind::Route, FrontendKey::Address);
        for set in [Set::HealthChecks, Set::PrimaryIp, Set::ClusterIps, frontends] {
            read(&set.name(), &mut |element| found.add(&set, element))?;
            // The others are large, and serve only to name the checks.
            if found.shared.is_empty() {
                break;
            }
        }
        Ok(Some(Self::of(&found)))
    }

    pub(crate) fn of(table: &KernelTable) -> Self {
        let names = service_names(table);
        let (mut record, mut balancer_ips) = (Self::default(), HashMap::<_, BTreeSet<_>>::new());
        for &shared in BTreeSet::from_iter(&table.shared) {
            match shared {
                SharedAddress::PrimaryIp(address) => record.primary_ip = Some(address),
                SharedAddress::HealthCheck { address, port, ready_local } => {
                    let Some(port) = NonZeroU16::new(port) else { continue };
                    let Some(service) = names.get(&address) else {
                        balancer_ips.entry(port).or_default().insert(address);
                        continue;
                    };
                    // A sync that was cut off can leave two counts. The lower one comes first.
                    record.checks.entry(service.clone()).or_insert(RecordedCheck {
                        port,
                        ready_local: ready_local.into(),
                        balancer_ips: BTreeSet::new(),
                    });
                }
                _ => {}
            }
        }
        for check in record.checks.values_mut() {
            check.balancer_ips = balancer_ips.get(&check.port).cloned().unwrap_or_default();
        }
        record
    }
}

/// The Service of each ClusterIP, from the comments of its frontends.
fn service_names(table: &KernelTable) -> HashMap<IpAddr, Name> {
    let frontends = table.frontends.iter();
    let named =
        frontends.filter(|(to, _)| table.shared.contains(&SharedAddress::ClusterIp(to.address)));
    let names = named.filter_map(|(to, elements)| {
        let comment = elements.comment.as_deref()?;
        let (namespace, name) = comment.split(':').next()?.split_once('/')?;
        Some((to.address, Name::new(namespace, name)))
    });
    names.collect()
}

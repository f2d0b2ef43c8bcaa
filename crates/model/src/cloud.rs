//! How long a cloud's load balancer goes on using a node whose health port fails.
//!
//! The probes cannot show this. A cloud probes from many checkers that may share an address, so
//! together they look far quicker than any one of them is.

use std::time::Duration;

use crate::Plan;

/// A cloud whose health checks are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloudProvider {
    /// Amazon Web Services.
    Aws,
    /// Google Compute Engine.
    Gce,
    /// Microsoft Azure.
    Azure,
}

/// The settings of a health check, as far as they are given. Times are in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Check {
    pub(crate) interval: Option<u32>,
    /// How many probes in a row must fail.
    pub(crate) threshold: Option<u32>,
    pub(crate) timeout: Option<u32>,
}

/// What a Service's annotations set for each cloud. GCE has no such annotations.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthCheckAnnotations {
    pub(crate) aws: Check,
    pub(crate) azure: Check,
}

impl CloudProvider {
    /// From a Node's `spec.providerID`.
    pub(crate) fn of(provider_id: &str) -> Option<Self> {
        match provider_id.split_once("://")?.0 {
            "aws" => Some(Self::Aws),
            "gce" => Some(Self::Gce),
            "azure" => Some(Self::Azure),
            _ => None,
        }
    }

    /// The interval, the threshold and the timeout that its controller sets by default. Where it has
    /// several kinds of load balancer, these are the slowest: on AWS, those of the Classic one.
    fn defaults(self) -> [u32; 3] {
        match self {
            Self::Aws => [10, 6, 5],
            Self::Gce => [8, 3, 1],
            // Azure has no timeout to set, so the default interval stands in for it.
            Self::Azure => [5, 2, 5],
        }
    }
}

impl Plan {
    /// The longest time from the health port's first failure until this node's cloud takes the node
    /// out of the Service's load balancer. `None` without a known cloud or a health port.
    pub fn cloud_detection_time(&self) -> Option<Duration> {
        let provider = self.host.provider.filter(|_| self.service.health_check_port.is_some())?;
        let given = match (provider, &self.service.health_check) {
            (CloudProvider::Aws, Some(annotations)) => annotations.aws,
            (CloudProvider::Azure, Some(annotations)) => annotations.azure,
            _ => Check::default(),
        };
        let [interval, threshold, timeout] = provider.defaults();
        let probes = given.interval.unwrap_or(interval) * given.threshold.unwrap_or(threshold);
        Some(Duration::from_secs((probes + given.timeout.unwrap_or(timeout)).into()))
    }
}

#[cfg(test)]
mod tests;

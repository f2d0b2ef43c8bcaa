//! What happens to the simulated cluster: rollouts, and the faults that they meet.

use super::*;
use crate::request::MAX_FORWARDS;

impl Simulation {
    /// Something happens about three times a second.
    pub(super) fn inject_fault(&mut self) {
        let (index, now) = (self.rng.usize(..NODES), self.now());
        let until = self.tick + self.rng.u64(..8 * SECOND);
        let may_fail = index != WITNESS && self.api.statuses[index].0 != NodeStatus::Deleted;
        let node = &mut self.nodes[index];
        match self.rng.u32(..600) {
            0..15 => self.replace_pod(),
            15..35 => {
                if let Some(&pod) = self.rng.choice(&self.waiting) {
                    self.api.move_pod(pod, self.rng.bool());
                }
            }
            35..41 => node.watch_lags = until,
            41..47 => node.sync_lags = until,
            47..51 => node.is_silent = until,
            51..53 if may_fail => self.stop_instance(index),
            53..55 if may_fail => {
                self.stop_instance(index);
                (0..2).for_each(|slice| self.api.set_peer(slice, index, false));
            }
            55..70 if may_fail => self.recover(index),
            70..74 if may_fail && node.hand_overs < MAX_FORWARDS => {
                let Some(instance) = &mut node.instance else { return };
                instance.gate.handle_writing_stopped(u64::MAX, now);
                (instance.is_yielding, node.hand_overs) = (true, node.hand_overs + 1);
                self.schedule(SECOND, Event::TakeOver(index));
            }
            74..76 if may_fail => self.api.statuses[index].0 = NodeStatus::NotReady,
            76..80 if may_fail && node.instance.is_none() && self.rng.bool() => {
                self.api.statuses[index].0 = NodeStatus::Deleted;
            }
            80..85 if may_fail && node.instance.is_some() => {
                // Its sluice pod moves between the slices of the peers, and is briefly in neither.
                (0..2).for_each(|slice| self.api.set_peer(slice, index, false));
                self.api.set_peer(self.rng.usize(..2), index, true);
            }
            _ => {}
        }
    }

    /// The hook comes before or after the slices change.
    fn replace_pod(&mut self) {
        self.api.start_pod(&mut self.rng);
        let pod = self.api.running.swap_remove(self.rng.usize(..self.api.running.len()));
        self.schedule(SECOND, Event::Hook(pod));
        self.schedule(3 * SECOND, Event::MarkTerminating(pod));
    }

    fn recover(&mut self, node: usize) {
        if self.api.statuses[node].0 == NodeStatus::NotReady {
            self.api.statuses[node] = (NodeStatus::Ready, self.tick + 10 * SECOND);
        }
        if self.nodes[node].instance.is_none() {
            self.api.set_peer(0, node, true);
            let instances = self.nodes.iter_mut().filter_map(|it| it.instance.as_mut());
            instances.for_each(|it| _ = it.reported.remove(&node));
            self.start_instance(node);
        }
    }

    /// A node that is down either comes back, or is found to be not Ready. Lags end by themselves.
    pub(super) fn end_faults(&mut self) {
        for node in 0..NODES {
            match self.api.statuses[node].0 {
                NodeStatus::Deleted => {}
                _ if self.nodes[node].instance.is_some() || self.rng.bool() => self.recover(node),
                _ => self.api.statuses[node].0 = NodeStatus::NotReady,
            }
        }
    }
}

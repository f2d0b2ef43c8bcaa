//! An explanation as text.

use std::net::SocketAddr;

use super::{Client, Conflict, Explanation, FrontendRoutes, Route, Unmatched, Verdict};
use crate::failover::Failover;
use crate::text::{Style, Table, ToText};

impl ToText for Explanation {
    fn to_text(&self, coloured: bool) -> String {
        let mut table = Table::new(coloured);
        for frontend in &self.frontends {
            table.gap();
            frontend.write(&mut table);
        }
        self.no_frontend.iter().for_each(|unmatched| unmatched.write(&mut table));
        if self.outdated || !self.conflicts.is_empty() {
            table.gap();
        }
        for Conflict { address, last_port, protocol, winner, loser, reason } in &self.conflicts {
            let address = with_range(*address, *last_port);
            let text = format!("{address}/{protocol} goes to {winner}, not {loser}: {reason}");
            table.row("Conflict", Style::Warning, text);
        }
        if self.outdated {
            let text = "the kernel refuses the Service's latest rules; the log has its error";
            table.row("Outdated", Style::Bad, text);
        }
        table.text
    }
}

impl FrontendRoutes {
    fn write(&self, table: &mut Table) {
        let Self { service, port_name, kind, address, protocol, .. } = self;
        let address = with_range(*address, self.last_port);
        let colon = if port_name.is_empty() { "" } else { ":" };
        table.row("Service", Style::Bold, format!("{service}{colon}{port_name}"));
        table.row("Frontend", Style::Bold, format!("{kind} {address}/{protocol}"));
        if self.relayed {
            table.row("Relayed", Style::Plain, "by sluice itself, not by the kernel");
        }
        if let Some(ranges) = &self.source_ranges {
            let list = Vec::from_iter(ranges.iter().map(ToString::to_string)).join(", ");
            table.row(
                "Open only to",
                Style::Warning,
                if list.is_empty() { "nobody" } else { &list },
            );
        }
        if let Some(seconds) = self.affinity_seconds {
            table.row("Affinity", Style::Plain, format!("ClientIP, for {seconds} s"));
        }
        if let Some(balance) = self.balance.as_ref().filter(|it| *it != "random") {
            let flags = if balance == "flow-hash" { "--from and --from-port" } else { "--from" };
            let is_open = |it: &Route| it.verdict == Verdict::Forward && it.hashed_to.is_none();
            let hint = format!("; give {flags} to see a client's endpoint");
            let hint = if self.routes.iter().any(is_open) { &*hint } else { "" };
            table.row("Balance", Style::Plain, format!("{balance}{hint}"));
        }
        if let Some(check) = &self.health_check {
            let (style, code) = if check.healthy { (Style::Good, 200) } else { (Style::Bad, 503) };
            let (port, ready) = (check.port, check.local_endpoints);
            table.row(
                "Health port",
                style,
                format!("{port} says {code}: {ready} ready on this node"),
            );
        }
        if let Some(reason) = self.failover.as_ref().and_then(Failover::why_off) {
            table.row("Failover", Style::Plain, reason);
        }
        self.routes.iter().for_each(|route| route.write(table));
    }
}

impl Route {
    fn write(&self, table: &mut Table) {
        let (style, verdict) = self.verdict.describe();
        let source = match self.verdict {
            Verdict::Forward if self.masquerade => ", masqueraded",
            Verdict::Forward => ", source kept",
            _ => "",
        };
        let summary = format!("{verdict}{source}; policy {}; {}", self.policy, self.reason);
        table.row(self.client.label(), style, summary);
        if let Some(address) = self.hashed_to {
            table.row("  hashed to", Style::Good, endpoint(address));
        }
        let width = self.endpoints.iter().map(|it| endpoint(it.address).len()).max().unwrap_or(0);
        for it in &self.endpoints {
            let (label, style) =
                if it.used { ("  in use", Style::Plain) } else { ("  left out", Style::Faint) };
            let share = it.percent.filter(|_| it.used).map(percentage).unwrap_or_default();
            let text = format!("{:width$}  {share:>5}  {}", endpoint(it.address), it.reason);
            table.row(label, style, text);
            if let Some(ejection) = &it.ejection {
                table.row("", Style::Warning, format!("{:width$}         {ejection}", ""));
            }
        }
    }
}

fn with_range(address: SocketAddr, last_port: Option<u16>) -> String {
    last_port.map_or(address.to_string(), |last| format!("{address}-{last}"))
}

fn endpoint(address: SocketAddr) -> String {
    if address.port() == 0 { address.ip().to_string() } else { address.to_string() }
}

fn percentage(percent: f64) -> String {
    let decimals = usize::from(percent < 1.0) + usize::from(percent < 99.95);
    format!("{percent:.decimals$}%")
}

impl Unmatched {
    fn write(&self, table: &mut Table) {
        let Self { address, protocol, reason, .. } = self;
        table.row("No frontend", Style::Bold, format!("{address}/{protocol}: {reason}"));
        for route in &self.routes {
            let (style, verdict) = route.verdict.describe();
            table.row(route.client.label(), style, format!("{verdict}; {}", route.reason));
        }
    }
}

impl Verdict {
    fn describe(&self) -> (Style, &str) {
        match self {
            Self::Forward => (Style::Good, "forwarded"),
            Self::Reject => (Style::Bad, "rejected"),
            Self::Drop => (Style::Bad, "dropped"),
            Self::Pass => (Style::Plain, "left alone"),
            Self::Redirect => (Style::Plain, "redirected to the drain gate"),
            Self::Other(name) => (Style::Warning, name),
        }
    }
}

impl Client {
    fn label(&self) -> &str {
        match self {
            Self::Pod => "From a pod",
            Self::Node => "From the node",
            Self::Outside => "From outside",
            Self::Other(name) => name,
        }
    }
}

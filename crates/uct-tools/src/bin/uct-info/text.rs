//! A survey as people read it.

use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use crate::survey::{DeviceReport, Port, Survey, TransportReport};

pub struct Page<'a>(pub &'a Survey);

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.devices.iter().try_for_each(|each| device(f, each))
    }
}

fn device(f: &mut Formatter<'_>, device: &DeviceReport) -> fmt::Result {
    let emulated = if device.emulated { " (emulated)" } else { "" };
    let excluded = if device.allowed {
        ""
    } else {
        " (not in UCX_NET_DEVICES)"
    };
    writeln!(f, "{}{emulated}{excluded}", device.name)?;
    if let Some(reason) = &device.unusable {
        writeln!(f, "  unusable   {reason}")?;
    }
    if let Some(adapter) = &device.adapter {
        let (part, firmware, guid) = (adapter.part_id, &adapter.firmware, &adapter.guid);
        writeln!(
            f,
            "  adapter    part {part}, firmware {firmware}, GUID {guid}"
        )?;
        writeln!(f, "  fork       {}", adapter.fork)?;
        if !adapter.offloads.is_empty() {
            writeln!(f, "  offloads   {}", adapter.offloads.join(", "))?;
        }
    }
    if let Some(found) = &device.port {
        port(f, found)?;
    }
    if device.unusable.is_none() {
        transports(f, &device.transports)?;
    }
    writeln!(f)
}

fn port(f: &mut Formatter<'_>, port: &Port) -> fmt::Result {
    let Port {
        state,
        link,
        lid,
        mtu,
        ..
    } = port;
    let gigabits = port.bytes_per_second * 8e-9;
    write!(
        f,
        "  port       {state}, {link}, {gigabits:.0} Gb/s, MTU {mtu}"
    )?;
    if *lid != 0 {
        let pkeys: Vec<_> = port.pkeys.iter().map(|key| format!("{key:#06x}")).collect();
        write!(f, ", LID {lid}, P_Keys {}", pkeys.join(" "))?;
    }
    writeln!(f)?;
    for gid in &port.gids {
        let roce = gid
            .roce
            .as_ref()
            .map_or(String::new(), |version| format!(", {version}"));
        let default = if gid.default { " (default)" } else { "" };
        writeln!(f, "  GID {:<6} {}{roce}{default}", gid.index, gid.address)?;
    }
    Ok(())
}

/// A column for each transport that opens, and the reason for each that does not.
fn transports(f: &mut Formatter<'_>, all: &[TransportReport]) -> fmt::Result {
    let open: Vec<_> = all.iter().filter(|each| each.unusable.is_none()).collect();
    let mut row = |label: &str, cell: &dyn Fn(&TransportReport) -> Option<String>| {
        write!(f, "\n  {label:<26}")?;
        let mut cells = open.iter().map(|each| cell(each).unwrap_or("-".into()));
        cells.try_for_each(|text| write!(f, "{text:>12}"))
    };
    let yes = |condition: bool| condition.then(|| "yes".to_owned());
    row("transport", &|each| Some(each.name.into()))?;
    if open.iter().any(|each| !each.allowed) {
        row("in UCX_TLS", &|each| yes(each.allowed))?;
    }
    for feature in open
        .iter()
        .flat_map(|each| &each.features)
        .collect::<BTreeSet<_>>()
    {
        row(feature, &|each| yes(each.features.contains(feature)))?;
    }
    for name in open
        .iter()
        .flat_map(|each| each.limits.keys())
        .collect::<BTreeSet<_>>()
    {
        row(name, &|each| {
            each.limits
                .get(name)
                .filter(|&&n| n > 0)
                .map(usize::to_string)
        })?;
    }
    row("estimated latency, us", &|each| {
        Some(format!("{:.2}", each.estimate.as_ref()?.latency_us))
    })?;
    row("estimated bandwidth, MiB/s", &|each| {
        Some(format!(
            "{:.0}",
            each.estimate.as_ref()?.bytes_per_second / f64::from(1 << 20)
        ))
    })?;
    writeln!(f)?;
    for each in all {
        if let Some(reason) = &each.unusable {
            writeln!(f, "  {} is unusable: {reason}", each.name)?;
        }
    }
    Ok(())
}

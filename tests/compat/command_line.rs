//! Subcommands, flags and the fields of the configuration file.
//!
//! Every command runs in a namespace of the lab, in case a version takes it as a reason to start.

use std::{collections::BTreeSet, iter};

use serde_json::{Value, json};
use sluice_lab::{Host, Lab, scratch_dir, write_atomically};

use crate::{
    json::leaves,
    manual::{Manual, flags_in},
    release::Release::{self, New, Old},
};

/// Values to try for a flag or a field, whose type the tests do not know.
fn sample_values() -> [Value; 12] {
    [
        json!(true),
        json!(false),
        json!(9),
        json!("9s"),
        json!("192.0.2.9"),
        json!("192.0.2.0/24"),
        json!(["192.0.2.0/24"]),
        json!("default/name"),
        json!("name"),
        json!("json"),
        json!("ipvs"),
        json!("NodeCIDR"),
    ]
}

/// Whether a version knows `flag`. With `--help` after it, the command does nothing else.
fn knows(release: Release, host: &Host, subcommand: &[&str], flag: &str) -> bool {
    let errors = release.run(host, &[subcommand, &[flag, "--help"]].concat()).stderr;
    !errors.contains("unexpected argument") && !errors.contains("unrecognized subcommand")
}

/// The flags of a command, out of those in its help and in the manual.
fn old_flags(host: &Host, subcommand: &[&str]) -> Vec<String> {
    let help = Old.run(host, &[subcommand, &["--help"]].concat()).success();
    let manual = Manual::of_old_release();
    let candidates = &flags_in(&help) | &manual.flags();
    candidates.into_iter().filter(|it| knows(Old, host, subcommand, it)).map(Into::into).collect()
}

/// The settings that `arguments` add up to, or the error if they are refused.
fn settings(release: Release, host: &Host, arguments: &[&str]) -> Result<Value, String> {
    let output = release.run(host, &[arguments, &["--write-config-to=-"]].concat());
    let config = serde_saphyr::from_str(&output.stdout).ok().filter(Value::is_object);
    config.filter(|_| output.status.success()).ok_or(output.stderr)
}

/// How this build's settings for `arguments` differ from `old`. It may have further fields.
fn differences(host: &Host, arguments: &[&str], old: &Value) -> Vec<String> {
    let new = match settings(New, host, arguments) {
        Ok(new) => new,
        Err(error) => return vec![format!("is refused: {error}")],
    };
    let changed = leaves(old).into_iter().filter(|(field, old)| new.pointer(field) != Some(old));
    let describe = |(field, old): (String, _)| match new.pointer(&field) {
        Some(new) => format!("gives {field} = {new}, and gave {old}"),
        None => format!("gives no {field}"),
    };
    changed.map(describe).collect()
}

#[test]
#[ignore = "run by tests/compat/run"]
fn every_subcommand_and_flag_is_still_known() {
    let lab = Lab::new();
    let host = &lab.nodes[0];
    for release in [Old, New] {
        assert!(!knows(release, host, &[], "--no-such-flag"), "unknown flags go unnoticed");
        assert!(!knows(release, host, &["no-such"], "-h"), "unknown subcommands go unnoticed");
    }
    let help = Old.run(host, &["--help"]).success();
    let listing = help.split("\n\n").find_map(|it| it.strip_prefix("Commands:\n"));
    // A description that is wrapped continues with a deeper indent, and so gives an empty name.
    let names = listing.expect("subcommands in the help").lines();
    let names = names.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let subcommands = names.filter(|name| !name.is_empty()).map(|name| vec![name]);

    let mut lost = Vec::new();
    for subcommand in iter::once(Vec::new()).chain(subcommands) {
        let flags = old_flags(host, &subcommand);
        println!("{subcommand:?}: {} flags", flags.len());
        assert!(!flags.is_empty(), "found no flags of {subcommand:?}");
        let unknown = flags.iter().filter(|flag| !knows(New, host, &subcommand, flag));
        lost.extend(unknown.map(|flag| [&subcommand[..], &[flag]].concat().join(" ")));
    }
    assert!(lost.is_empty(), "this build does not know: {lost:#?}");
}

#[test]
#[ignore = "run by tests/compat/run"]
fn every_flag_still_gives_the_same_settings() {
    let lab = Lab::new();
    let host = &lab.nodes[0];
    let defaults = settings(Old, host, &[]).expect("the default settings");
    let mut faults = differences(host, &[], &defaults);
    let mut effective = 0;
    for flag in old_flags(host, &[]) {
        // A value that changes the settings is the best test. Otherwise any accepted one will do.
        let mut chosen = None;
        for value in sample_values().iter().filter(|it| !it.is_array()) {
            let argument = format!("{flag}={}", value.to_string().trim_matches('"'));
            let Ok(old) = settings(Old, host, &[&argument]) else { continue };
            let has_effect = old != defaults;
            chosen = Some((argument, old));
            if has_effect {
                effective += 1;
                break;
            }
        }
        if let Some((argument, old)) = chosen {
            let found = differences(host, &[&argument], &old);
            faults.extend(found.iter().map(|it| format!("{argument} {it}")));
        }
    }
    println!("{effective} flags changed the settings");
    assert!(effective > 0, "no flag changed the old release's settings");
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
#[ignore = "run by tests/compat/run"]
fn every_config_field_still_gives_the_same_settings() {
    let (lab, folder) = (Lab::new(), scratch_dir());
    let (host, file) = (&lab.nodes[0], folder.path().join("config.json"));
    let config_flag = format!("--config={}", file.display());
    let (mut faults, mut fields, mut tested) = (Vec::new(), BTreeSet::new(), BTreeSet::new());

    // Some fields take effect only in one proxy mode, or with one way of detecting pods.
    for flags in [
        "--proxy-mode=nftables",
        "--proxy-mode=iptables --detect-local-mode=BridgeInterface --pod-bridge-interface=br0",
        "--proxy-mode=ipvs --detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=pod",
    ] {
        let base = settings(Old, host, &Vec::from_iter(flags.split(' '))).expect(flags);
        for (field, _) in leaves(&base) {
            fields.insert(field.clone());
            for value in sample_values() {
                if tested.contains(&field) {
                    break;
                }
                let mut config = base.clone();
                *config.pointer_mut(&field).expect("a field of this file") = value.clone();
                write_atomically(&file, &config.to_string());
                let Ok(old) = settings(Old, host, &[&config_flag]) else { continue };
                if old.pointer(&field) != base.pointer(&field) {
                    let found = differences(host, &[&config_flag], &old);
                    faults.extend(found.iter().map(|it| format!("{field}: {value} {it}")));
                    tested.insert(field.clone());
                }
            }
        }
    }
    println!("{} fields changed the settings", tested.len());
    assert!(faults.is_empty(), "{faults:#?}");
    let untested = Vec::from_iter(fields.difference(&tested));
    assert_eq!(untested, ["/apiVersion", "/kind"], "add a sample value for the other fields");
}

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;

use nix::errno::Errno;
use tempfile::tempdir;

use super::*;
use crate::state::store::Store;

fn service(name: &str, port: u16) -> String {
    format!(
        "---\napiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\n\
         spec: {{clusterIP: 10.96.0.1, ports: [{{port: {port}}}]}}\n"
    )
}

fn write(folder: &Path, name: &str, text: &str) -> PathBuf {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    path
}

fn start(path: &Path) -> anyhow::Result<ManifestFollower> {
    ManifestFollower::start(ManifestSource::new(&[path.into()], "node")?, Store::default().writer())
}

/// Looks at the files once, and gives each changed Service with its port or as gone.
fn look(follower: &mut ManifestFollower) -> Vec<String> {
    follower.refresh().unwrap();
    let changes = follower.store.edit(|it| it.take_changes());
    let changed = changes.services.into_iter().map(|(name, it)| match it.service {
        Some(service) => format!("{}:{}", name.name(), service.ports[0].port),
        None => format!("{}:gone", name.name()),
    });
    BTreeSet::from_iter(changed).into_iter().collect()
}

/// Looks until something changes.
fn next(follower: &mut ManifestFollower) -> Vec<String> {
    for _ in 0..5 {
        let changed = look(follower);
        if !changed.is_empty() {
            return changed;
        }
        follower.files.wait().unwrap();
    }
    panic!("no change was seen");
}

#[test]
fn a_folders_files_come_and_go_and_the_last_name_counts() {
    let root = tempdir().unwrap();
    let folder = root.path();
    for skipped in [".a.yaml", "a.yaml~", "README.md", "sub/a.yaml"] {
        write(folder, skipped, "broken");
    }
    write(folder, "1.yaml", &(service("a", 1) + &service("b", 1)));
    let mut follower = start(folder).unwrap();
    assert_eq!(next(&mut follower), ["a:1", "b:1"]);

    let second = write(folder, "2.YML", &(service("a", 2) + &service("c", 2)));
    assert_eq!(next(&mut follower), ["a:2", "c:2"]);
    fs::rename(second, folder.join("3.yaml")).unwrap();
    assert!(look(&mut follower).is_empty());
    fs::remove_file(folder.join("3.yaml")).unwrap();
    assert_eq!(next(&mut follower), ["a:1", "c:gone"]);
}

#[test]
fn a_broken_file_is_fatal_at_first_and_later_holds_up_no_other() {
    let root = tempdir().unwrap();
    let folder = root.path();
    let broken = service("a", 1).replace("port: 1", "port: http");
    let path = write(folder, "a.yaml", &broken);
    let error = start(folder).err().unwrap().to_string();
    assert!(error.starts_with(&format!("{}:5: Service default/a: ", path.display())), "{error}");

    write(folder, "a.yaml", &service("a", 1));
    let mut follower = start(folder).unwrap();
    assert_eq!(next(&mut follower), ["a:1"]);
    write(folder, "a.yaml", &broken);
    write(folder, "b.yaml", &service("b", 1));
    assert_eq!(next(&mut follower), ["b:1"]);
    write(folder, "a.yaml", &service("a", 2));
    assert_eq!(next(&mut follower), ["a:2"]);
}

#[test]
fn a_file_that_is_missing_or_half_written_keeps_its_objects() {
    let root = tempdir().unwrap();
    let path = write(root.path(), "a.yaml", &service("a", 1));
    let mut follower = start(&path).unwrap();
    assert_eq!(next(&mut follower), ["a:1"]);
    for port in [2, 3] {
        let mut file = File::create(&path).unwrap();
        assert!(look(&mut follower).is_empty());
        file.write_all(service("a", port).as_bytes()).unwrap();
        assert!(look(&mut follower).is_empty());
        drop(file);
        assert_eq!(next(&mut follower), [format!("a:{port}")]);
        fs::remove_file(&path).unwrap();
        assert!(look(&mut follower).is_empty());
    }
}

#[test]
fn a_config_maps_swap_is_one_change() {
    let root = tempdir().unwrap();
    let folder = root.path();
    let publish = |port: u16| {
        for name in ["a", "b"] {
            write(folder, &format!("..{port}/{name}.yaml"), &service(name, port));
        }
        symlink(format!("..{port}"), folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    };
    publish(1);
    for file in ["a.yaml", "b.yaml"] {
        symlink(format!("..data/{file}"), folder.join(file)).unwrap();
    }
    let mut follower = start(folder).unwrap();
    assert_eq!(next(&mut follower), ["a:1", "b:1"]);
    publish(2);
    assert_eq!(next(&mut follower), ["a:2", "b:2"]);
}

#[test]
fn a_read_that_the_system_failed_is_tried_again() {
    let root = tempdir().unwrap();
    write(root.path(), "a.yaml", &service("a", 1));
    let mut follower = start(root.path()).unwrap();
    assert_eq!(next(&mut follower), ["a:1"]);

    write(root.path(), "a.yaml", &service("a", 2));
    for reports in [1, 0] {
        let events = follower.files.poll::<()>(|_| Err(Errno::EMFILE.into())).unwrap();
        assert_eq!(events.len(), reports);
    }
    assert_eq!(next(&mut follower), ["a:2"]);
}

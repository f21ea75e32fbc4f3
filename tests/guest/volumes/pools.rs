//! Each kind of pool, on the guest's drive.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use farblock_tests::fixtures::volumes::{folder_pool, kill_at_sync};
use farblock_tests::lab::DRIVE;
use farblock_tests::{Process, Serve, Target, run, sh};

pub const FOLDER: &str = "/run/pool";

/// The step at which the wrapper around `lvm` kills the daemon, if this file exists.
const COUNTDOWN: &str = "/run/countdown";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Lvm,
    Xfs,
    Btrfs,
}

/// Kills the daemon at some step, until it is dropped.
pub struct Killer(#[expect(dead_code)] Option<Process>);

impl Drop for Killer {
    fn drop(&mut self) {
        _ = fs::remove_file(COUNTDOWN);
    }
}

impl Kind {
    /// Makes a pool with room for about `megabytes`, which [`Kind::grow`] adds to.
    pub fn make(self, megabytes: usize) -> Serve {
        let mount = |mkfs: &str| {
            sh(format!(
                "{mkfs} {DRIVE}; mkdir {FOLDER}; mount {DRIVE} {FOLDER}
                 fallocate -l $(( $(stat -f -c '%a * %S' {FOLDER}) - ({megabytes} << 20) )) {FOLDER}/filler"
            ));
            Serve::config(&folder_pool(FOLDER))
        };
        match self {
            Self::Xfs => mount("mkfs.xfs -q -K -d size=400m"),
            Self::Btrfs => mount("mkfs.btrfs -q -K"),
            Self::Lvm => {
                // The guest has no udev and no dmeventd.
                sh(format!(
                    "mkdir -p /etc/lvm /run/lock; modprobe dm-thin-pool
                     echo 'activation {{ udev_sync = 0 udev_rules = 0 monitoring = 0 }}
                           devices {{ obtain_device_list_from_udev = 0 }}' >/etc/lvm/lvmlocal.conf
                     vgcreate my-vg {DRIVE}
                     lvcreate --type thin-pool -n my-thin -L {megabytes}m --poolmetadataspare n my-vg"
                ));
                Serve::config("[[pool]]\nname = 'fast'\nlvm = 'my-vg/my-thin'\n")
            }
        }
    }

    pub fn grow(self) {
        sh(match self {
            Self::Lvm => "lvextend -L +64m my-vg/my-thin",
            Self::Xfs | Self::Btrfs => "rm /run/pool/filler",
        });
    }

    /// How many images the pool itself has, whole or not.
    pub fn stored(self) -> usize {
        match self {
            Self::Lvm => {
                sh("lvs --noheadings -o lv_name my-vg").text().matches("farblock-").count()
            }
            _ => (fs::read_dir(FOLDER).unwrap().count() - 3).div_ceil(2),
        }
    }

    /// Makes the daemon die at one of its syncs, or as it starts one of LVM's commands. That command
    /// goes on without it.
    pub fn kill_at(self, target: &Target, step: usize) -> Killer {
        if self != Self::Lvm {
            return Killer(Some(kill_at_sync(run("strace"), target, step)));
        }
        let wrapper = format!(
            r#"#!/bin/sh
            if [ -e {COUNTDOWN} ] && [ "$1" != lvs ] && read left <{COUNTDOWN}; then
              echo $((left - 1)) >{COUNTDOWN}
              [ "$left" != 1 ] || {{ kill -9 $PPID; exec >/dev/null 2>&1; }}
            fi
            exec /run/real/lvm "$@""#
        );
        if !fs::exists("/run/real").unwrap() {
            sh(
                "mkdir /run/real; cp /usr/sbin/lvm /run/real; rm /usr/sbin/lvm; ln -sf /run/real/lvm /usr/sbin/lvs",
            );
            fs::write("/usr/sbin/lvm", wrapper).unwrap();
            fs::set_permissions("/usr/sbin/lvm", PermissionsExt::from_mode(0o755)).unwrap();
        }
        fs::write(COUNTDOWN, format!("{step}\n")).unwrap();
        Killer(None)
    }
}

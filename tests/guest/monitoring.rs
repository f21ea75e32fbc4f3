//! The health of drives, as hosts, the status and the metrics report it.

use farblock_nvme::admin::AdminOpcode;
use farblock_tests::fixtures::monitoring::{metric, serve};
use farblock_tests::raw::{self, Data, command};
use farblock_tests::{Target, device, kernel, lab};
use farblock_tests::{run, sh, wait_for};
use serde_json::{Value, json};

/// The fields of a SMART log that the target must pass on from the drive unchanged.
fn figures(log: &Value) -> [Value; 7] {
    let keys = ["critical_warning", "temperature", "avail_spare", "spare_thresh", "percent_used"];
    let keys = [&keys[..], &["power_on_hours", "media_errors"]].concat();
    std::array::from_fn(|index| log.get(keys[index]).unwrap().clone())
}

#[test]
#[ignore = "make test-guest"]
fn a_host_sees_the_health_of_the_drive_and_is_told_of_a_warning() {
    lab::in_guest(|| {
        let drive = || figures(&run("nvme smart-log /dev/nvme0 -o json").succeeds().json());
        let wait_for_reading = |target: &Target| {
            wait_for("a reading", || {
                Some(target.status()["drives"].clone()).filter(|it| it[0]["health"].is_object())
            })
        };
        sh(format!("addpart {0} 1 2048 32768; addpart {0} 2 40960 32768", lab::DRIVE));
        let volume =
            format!("path = '{}'", device::mapped("volume", "0 32768 linear /dev/nvme0n1p2 0"));
        let mut target = serve(&["path = '/dev/nvme0n1p1'", &volume, "memory = '8M'"]).start();
        let drives = wait_for_reading(&target);
        assert_eq!(drives.as_array().unwrap().len(), 1);
        assert_eq!([&drives[0]["serial"], &drives[0]["error"]], [&json!("lab0"), &Value::Null]);
        let host = kernel::Host::connect(target.tcp());
        let shown = |options: &str| figures(&host.report(&format!("smart-log {options}")));
        let healthy = drive();
        assert_eq!(healthy[..2], [0, 323]);
        ["", "-n 1", "-n 2"].into_iter().for_each(|options| assert_eq!(shown(options), healthy));

        let mut watcher = raw::Host::new(target.tcp()).connect();
        let wanted = command(AdminOpcode::SET_FEATURES.0, 0, &[0x0b, 0b10]);
        watcher.admin.execute(wanted, Data::None).result();
        watcher.admin.submit(command(AdminOpcode::EVENT_REQUEST.0, 0, &[]), Data::None);
        run("nvme set-feature /dev/nvme0 --feature-id 4 --value 300").succeeds();
        // A health event, for a temperature threshold, with the SMART log to read.
        assert_eq!(watcher.admin.next_reply().unwrap().result(), 0x02_01_01);
        let hot = drive();
        assert_eq!(hot[0], 0b10);
        assert_eq!([shown(""), shown("-n 2")], [hot.clone(), hot.clone()]);
        assert_eq!(shown("-n 3")[..3], [0, 0, 100]);
        assert!(target.ask("status").succeeds().text().contains("WARNING: temperature"));
        let raised = |name| metric(&target, "farblock_drive_critical_warning", &[name]);
        assert_eq!([raised("temperature"), raised("spare")], [1.0, 0.0]);
        assert_eq!(metric(&target, "farblock_drive_temperature_celsius", &["lab0"]), 50.0);
        drop((host, watcher));
        target.stop().says(&["nvme0 has a critical warning: temperature"]);

        device::dmsetup("remove volume").succeeds();
        let mut target = serve(&["path = '/dev/ng0n1'"]).start();
        wait_for_reading(&target);
        assert_eq!(figures(&kernel::Host::connect(target.tcp()).report("smart-log")), hot);
        target.stop();

        let weak = ["setpriv", "--bounding-set=-sys_admin"];
        let target = serve(&["path = '/dev/nvme0n1'"]).through(&weak).start();
        let error = wait_for("a refusal", || {
            target.status()["drives"][0]["error"].as_str().map(str::to_owned)
        });
        assert!(error.contains("CAP_SYS_ADMIN"), "{error}");
        assert_eq!(metric(&target, "farblock_drive_unreadable", &[]), 1.0);
    });
}

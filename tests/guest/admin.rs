//! The admin command set, as nvme-cli reads it.

use farblock_tests::data::Direct;
use farblock_tests::kernel::{Host, status_of};
use farblock_tests::{KIB, NQN, Serve, Transport, kernel, lab, run};
use serde_json::{Value, json};

#[test]
#[ignore = "make test-guest"]
fn nvme_cli_reads_and_sets_everything_that_is_advertised() {
    lab::in_guest(|| {
        let second =
            "[[subsystem.namespace]]\nid = 7\nmemory = '8M'\nblock_size = 4096\nread_only = true";
        let keys = format!("path = '{}'\nwrite_cache = 'back'\n{second}", lab::DRIVE);
        let target = Serve::namespace(&keys).start();
        for transport in lab::TRANSPORTS {
            let host = Host::connect(target.address(transport));
            assert_eq!(kernel::disk_attribute(&host.disk(7), "ro"), "1");
            let subsystem = &target.status()["subsystems"][0];
            identifies_the_controller(&host, subsystem, transport);
            identifies_the_namespaces(&host, subsystem);
            counts_what_it_does(&host);
            logs_errors(&host);
            has_the_other_logs(&host);
            keeps_features(&host);
            refuses_what_it_lacks(&host);
            host.assert_undisturbed();
        }
    });
}

/// Expects `found` to have every member of `expected`.
#[track_caller]
fn assert_has(found: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&found[key], value, "{key}");
    }
}

fn identifies_the_controller(host: &Host, subsystem: &Value, transport: Transport) {
    let controller = host.report("id-ctrl");
    let in_capsule = if transport == Transport::Rdma { 4 * KIB } else { 16 * KIB };
    assert_has(
        &controller,
        json!({
            "subnqn": NQN, "ver": 0x1_0400, "cntrltype": 1, "mdts": 8, "aerl": 3, "fuses": 1,
            "ioccsz": (64 + in_capsule) / 16, "iorcsz": 1, "icdoff": 0, "sqes": 0x66, "cqes": 0x44,
        }),
    );
    assert_eq!(controller["sn"].as_str().unwrap().trim(), subsystem["serial"]);
    assert_eq!(controller["cntlid"].to_string(), host.attribute("cntlid"));
    for (field, bits) in [("oncs", 0x1ad), ("vwc", 1), ("cmic", 0xb), ("ctratt", 0x41), ("lpa", 6)]
    {
        assert_eq!(controller[field].as_u64().unwrap() & bits, bits, "{field}");
    }
}

fn identifies_the_namespaces(host: &Host, subsystem: &Value) {
    assert_eq!(host.report("list-ns")["nsid_list"], json!([{"nsid": 1}, {"nsid": 7}]));
    assert_eq!(host.report("list-ns -n 2")["nsid_list"], json!([{"nsid": 7}]));
    assert_eq!(host.report("id-ns -n 2")["nsze"], 0);
    for (index, nsid, blocks, shift, protected) in [(0, 1, 1 << 21, 9, 0), (1, 7, 2048, 12, 1)] {
        let status = &subsystem["namespaces"][index];
        let namespace = host.report(&format!("id-ns -n {nsid}"));
        let nguid = status["nguid"].as_str().unwrap().replace('-', "");
        let expected =
            json!({"nsze": blocks, "ncap": blocks, "nmic": 1, "nsattr": protected, "nguid": nguid});
        assert_has(&namespace, expected);
        assert_has(&namespace["lbafs"][0], json!({"ds": shift, "ms": 0}));

        let list = host.report(&format!("ns-descs -n {nsid}"));
        let has = |key, value: &Value| {
            list["ns-descs"].as_array().unwrap().iter().any(|it| &it[key] == value)
        };
        assert!(has("uuid", &status["uuid"]) && has("nguid", &json!(nguid)), "{list}");
    }
}

fn counts_what_it_does(host: &Host) {
    let counters = || {
        let log = host.report("smart-log");
        ["host_read_commands", "host_write_commands", "data_units_read", "data_units_written"]
            .map(|key| log[key].as_str().unwrap().parse::<u64>().unwrap())
    };
    let disk = Direct::open(&host.disk(1));
    let before = counters();
    // A data unit is 512,000 bytes.
    for _ in 0..3 {
        run(format!("nvme read {} -c 999 -z 512000", host.disk(1))).succeeds();
    }
    for _ in 0..20 {
        disk.write(0, &[1; 51_200]);
    }
    let after = counters();
    assert_eq!([0, 1, 2, 3].map(|index| after[index] - before[index]), [3, 20, 3, 2]);
}

fn logs_errors(host: &Host) {
    for block in [9_000_001, 9_000_002] {
        run(format!("nvme read {} -s {block} -z 512", host.disk(1))).fails();
    }
    let log = host.report("error-log -e 2");
    let [newest, older] = &log["errors"].as_array().unwrap()[..] else { panic!("{log}") };
    assert_has(older, json!({"lba": 9_000_001, "nsid": 1}));
    let count = older["error_count"].as_u64().unwrap() + 1;
    assert_has(newest, json!({"lba": 9_000_002, "error_count": count}));
    assert_eq!(newest["status_field"].as_u64().unwrap() & 0x7ff, 0x80);
    let health = json!({"num_err_log_entries": count.to_string(), "media_errors": "0"});
    assert_has(&host.report("smart-log"), health);
}

fn has_the_other_logs(host: &Host) {
    let firmware = host.report("fw-log").to_string();
    assert!(firmware.contains(&host.attribute("firmware_rev")), "{firmware}");
    assert!(firmware.contains(r#"(afi)":1"#), "{firmware}");

    let changed = host.nvme("changed-ns-list-log -o binary").succeeds().stdout;
    assert!(changed == [0; 4096]);

    // A dword for each opcode: bit 0 says that it works, bit 1 that it changes blocks.
    let effects = host.nvme("effects-log --csi=0 -o binary").succeeds().stdout;
    let with = |table: usize, bit: u8| -> Vec<_> {
        (0..0xc0).filter(|opcode| effects[table + opcode * 4] & bit != 0).collect()
    };
    assert_eq!(
        with(0, 1).into_iter().filter(|&it| it != 0x7f).collect::<Vec<_>>(),
        [2, 6, 8, 9, 0xa, 0xc, 0x18]
    );
    assert_eq!(with(1024, 1), [0, 1, 2, 5, 8, 9, 0xc, 0xd, 0xe, 0x11, 0x15, 0x19, 0x80, 0x81]);
    assert_eq!(with(1024, 2), [1, 8, 9, 0x19]);
}

fn keeps_features(host: &Host) {
    let get = |feature: u8| {
        let text = host.nvme(&format!("get-feature -f {feature}")).succeeds().text();
        let digits = text.rsplit_once("value:").unwrap().1.trim_start_matches("0x");
        u32::from_str_radix(digits, 16).unwrap()
    };
    let connected: u32 = host.attribute("queue_count").parse().unwrap();
    assert!((get(0x07) & 0xffff) + 2 >= connected);
    assert_eq!((get(0x06), get(0x0f)), (1, 60_000));
    for (feature, value) in [(0x0b, 0x1f), (0x0b, 0x100), (0x0f, 90_000)] {
        host.nvme(&format!("set-feature -f {feature} -v {value}")).succeeds();
        assert_eq!(get(feature), value);
    }
    assert_eq!(status_of(&host.nvme("set-feature -f 0xb -v 0 --save").output()), 0x10d);
}

fn refuses_what_it_lacks(host: &Host) {
    let abort = host.nvme("admin-passthru -o 8 --cdw10=0x12340001").succeeds();
    abort.says(&["result: 0x00000001"]);
    for (command, status) in [
        ("get-feature -f 0x77", 0x02),
        ("get-log -i 0x7e -l 512", 0x109),
        ("admin-passthru -o 6 -r -l 4096 --cdw10=0x7e", 0x02),
        ("admin-passthru -o 0x80 -n 1", 0x01),
    ] {
        assert_eq!(status_of(&host.nvme(command).output()), status, "{command}");
    }
}

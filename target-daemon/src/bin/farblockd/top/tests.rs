use farblock_target_api::status::{Counters, Latency};
use ratatui::Terminal;
use ratatui::backend::TestBackend;

use super::rates::{Rates, Reading, Row};
use super::*;

/// `count` reads of 4 KiB that took 100 µs each, and `slow` that took 2 ms.
fn reading(name: &str, count: u64, slow: u64) -> Reading {
    let counters = Counters {
        reads: count + slow,
        bytes_read: (count + slow) * 4096,
        read_latency: Latency { counts: vec![count, slow, 0], total_us: count * 100 + slow * 2000 },
        ..Counters::default()
    };
    (Row { name: name.to_owned(), ..Row::default() }, counters)
}

fn sample(namespaces: Vec<Reading>, hosts: Vec<Reading>) -> Sample {
    let keyed = |all: Vec<Reading>| (0..).map(|key| format!("{key}")).zip(all).collect();
    Sample {
        bounds: vec![128e-6, 4e-3],
        namespaces: keyed(namespaces),
        hosts: keyed(hosts),
        ..Sample::default()
    }
}

fn figures(rates: &Rates) -> [String; 4] {
    [Column::Iops, Column::ReadBytes, Column::Mean, Column::P99].map(|it| it.text(rates, 0))
}

fn draw(screen: &mut Screen, width: u16, height: u16) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    let lines = terminal.backend().buffer().content.chunks(width.max(1).into());
    lines.map(|line| line.iter().map(|cell| cell.symbol()).collect()).collect()
}

/// Namespace `n` does `n` reads in a second, and the one in the middle is offline.
fn crowded() -> Screen {
    let mut all = Vec::from_iter((1..=1000).map(|n| reading(&format!("nqn:db/{n}"), n, 0)));
    all[499].0.state = Some("offline: it does not exist".to_owned());
    all[499].0.is_offline = true;
    let hosts = vec![reading(&format!("{}\x1b[2J:node", "名".repeat(60)), 7, 0)];
    let mut screen = Screen::new(Column::Iops);
    screen.report = Ok(sample(all, hosts).since(&Sample::default(), Duration::from_secs(1)));
    screen
}

#[test]
fn a_report_covers_only_its_interval() {
    let before = sample(vec![reading("a", 50, 9000), reading("b", 9000, 0)], vec![]);
    let now = vec![reading("a", 50 + 9900, 9000 + 100), reading("b", 98, 2), reading("c", 0, 0)];
    let report = sample(now, vec![]).since(&before, Duration::from_secs(2));
    let [steady, restarted, idle] = &report.namespaces[..] else { panic!() };
    assert_eq!(figures(&steady.rates), ["5.00k", "19.5MiB", "119us", "128us"]);
    assert_eq!(figures(&restarted.rates), ["50", "200KiB", "138us", "4.00ms"]);
    assert_eq!(figures(&idle.rates), ["0", "0B", "-", "-"]);
    assert_eq!(report.total.reads_per_second, 5050.0);
}

#[test]
fn a_host_has_one_row_for_all_subsystems() {
    let before = sample(vec![], vec![reading("h", 100, 0), reading("h", 5000, 0)]);
    let now = sample(vec![], vec![reading("h", 110, 0), reading("h", 3, 0)]);
    let [host] = &now.since(&before, Duration::from_secs(1)).hosts[..] else { panic!() };
    assert_eq!(host.rates.reads_per_second, 13.0);
}

#[test]
fn a_thousand_namespaces_sort_and_scroll_with_the_offline_one_first() {
    let mut screen = crowded();
    let lines = draw(&mut screen, 80, 24);
    assert!(lines[0].starts_with("1 OFFLINE") && lines[1].starts_with("NAMESPACES 1-19/1000"));
    assert!(lines[2].starts_with("nqn:db/500 ") && lines[2].contains("it does not exist"));
    assert!(lines[3].starts_with("nqn:db/1000 ") && lines[3].contains("1.00k"), "{lines:#?}");
    assert!(lines[22].starts_with('…') && lines[22].contains(r"\u{1b}[2J:node"));
    assert!(lines[22].ends_with("128us        0"), "{lines:#?}");

    screen.press(KeyCode::End);
    assert!(draw(&mut screen, 80, 24)[20].starts_with("nqn:db/1 "));
    screen.press(KeyCode::PageUp);
    assert!(draw(&mut screen, 80, 24)[20].starts_with("nqn:db/20 "));
    [KeyCode::Home, KeyCode::Left].into_iter().for_each(|key| screen.press(key));
    assert!(draw(&mut screen, 80, 24)[4].starts_with("nqn:db/2 "));
    screen.press(KeyCode::Char('r'));
    assert!(draw(&mut screen, 80, 24)[4].starts_with("nqn:db/999 "));

    screen.report = Err("gone".to_owned());
    assert!(!draw(&mut screen, 80, 24).concat().contains("nqn"));
}

#[test]
fn any_size_of_terminal_will_do() {
    let mut screen = crowded();
    for (width, height) in [0, 1, 9, 10, 33, 200].map(|w| [0, 1, 2, 9, 10].map(|h| (w, h))).concat()
    {
        screen.press(KeyCode::Right);
        draw(&mut screen, width, height);
    }
    screen = crowded();
    screen.press(KeyCode::Tab);
    let lines = draw(&mut screen, 30, 4);
    assert!(lines[1].starts_with("HOSTS 1") && lines[2].ends_with("node        7"), "{lines:#?}");
}

//! `farblockd top`: the differences between one status and the next.

mod columns;
mod rates;
mod screen;
#[cfg(test)]
mod tests;

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use anyhow::{Context, Result};
use clap::Args;
use farblock_target_api::Client;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::cli::common::DaemonArgs;
use columns::Column;
use rates::{Report, Sample};
use screen::Screen;

/// On a terminal, the first figures come this soon whatever the interval.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Top {
    /// The time between reports
    #[arg(long, value_name = "TIME", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// Print this many reports as plain text [default: 1, where there is no terminal]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Print each report as a line of JSON
    #[arg(long)]
    json: bool,
    /// The column to sort by
    #[arg(long, value_name = "COLUMN", default_value = "iops")]
    sort: Column,
    /// Give each host a row for each namespace that it uses
    #[arg(long)]
    by_namespace: bool,
    #[command(flatten)]
    daemon: DaemonArgs,
}

struct Sampler {
    client: Client,
    last: Option<(Instant, Sample)>,
}

impl Top {
    pub async fn run(&self) -> Result<()> {
        let mut sampler = Sampler { client: self.daemon.lenient_client()?, last: None };
        sampler.read().await?;
        let has_terminal = io::stdin().is_terminal()
            && io::stdout().is_terminal()
            && env::var_os("TERM").is_some_and(|name| name != "dumb");
        if self.json || self.count.is_some() || !has_terminal {
            return self.print(sampler).await;
        }
        // From here on a signal must not end the process with the terminal in our mode.
        let [mut terminate, mut interrupt, mut hangup, mut quit] = [
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::hangup())?,
            signal(SignalKind::quit())?,
        ];
        let mut terminal = ratatui::try_init().context("cannot use the terminal. Give --count")?;
        let shown = tokio::select! {
            shown = self.show(sampler, &mut terminal) => shown,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
            _ = hangup.recv() => Ok(()),
            _ = quit.recv() => Ok(()),
        };
        _ = terminal.show_cursor();
        _ = ratatui::try_restore();
        // Dropping it would complain of a terminal that has gone, to that terminal, and panic.
        mem::forget(terminal);
        shown
    }

    async fn print(&self, mut sampler: Sampler) -> Result<()> {
        for _ in 0..self.count.unwrap_or(1) {
            tokio::time::sleep(self.interval).await;
            let mut report = sampler.read().await?.unwrap_or_default();
            self.sort.sort(false, &mut report);
            let text = match self.json {
                true => serde_json::to_string(&report)? + "\n",
                false => columns::plain(&report, self.by_namespace),
            };
            match io::stdout().write_all(text.as_bytes()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                written => written.context("cannot write to standard output")?,
            }
        }
        Ok(())
    }

    async fn show(&self, mut sampler: Sampler, terminal: &mut DefaultTerminal) -> Result<()> {
        let (event_sender, mut events) = mpsc::channel(64);
        thread::spawn(move || while event_sender.blocking_send(event::read()).is_ok() {});
        // Sampling has its own task, so that the keys work while the daemon does not answer.
        let ((report_sender, mut reports), interval) = (mpsc::channel(1), self.interval);
        tokio::spawn(async move {
            let mut pause = interval.min(FIRST_INTERVAL);
            loop {
                tokio::time::sleep(mem::replace(&mut pause, interval)).await;
                let report = match sampler.read().await {
                    Ok(report) => report.ok_or("measuring".to_owned()),
                    Err(error) => Err(format!("waiting for the daemon: {error:#}")),
                };
                if report_sender.send(report).await.is_err() {
                    return;
                }
            }
        });
        let mut screen = Screen::new(self.sort);
        screen.is_by_namespace = self.by_namespace;
        loop {
            terminal.draw(|frame| screen.draw(frame)).context("cannot write to the terminal")?;
            tokio::select! {
                Some(report) = reports.recv() => screen.report = report,
                Some(event) = events.recv() => {
                    let Event::Key(key) = event.context("cannot read the terminal")? else {
                        continue;
                    };
                    match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
                        (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), true) => {
                            return Ok(());
                        }
                        (code, _) => screen.press(code),
                    }
                }
            }
        }
    }
}

impl Sampler {
    /// What has happened since the last reading, if that one succeeded.
    async fn read(&mut self) -> Result<Option<Report>> {
        // The time is taken before the call, since the daemon reads its counters before it builds
        // the answer.
        let (before, now) = (self.last.take(), Instant::now());
        let status = self.client.status().await?;
        let (_, sample) = self.last.insert((now, Sample::of(&status)));
        Ok(before.map(|(then, before)| sample.since(&before, now - then)))
    }
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let time = farblock_fabric::parse_time(text).ok();
    time.filter(|it| (0.1..=3600.0).contains(&it.as_secs_f64())).ok_or("give 0.1 to 3600 seconds")
}

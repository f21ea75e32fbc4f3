//! What `top` shows on a terminal, and what the keys do to it.

use clap::ValueEnum;
use farblock_fabric::printable;
use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use super::columns::{self, Column, WIDTH};
use super::rates::{Report, Row};

const KEYS: &str = "q quit  tab other table  ↑↓ scroll  ←→ sort  r reverse  n by namespace";

/// The columns in the order in which they get room.
const IMPORTANCE: [Column; 10] = {
    use Column::*;
    [Iops, Mean, ReadBytes, WriteBytes, P99, Errors, Wait, Drive, Reads, Writes]
};
const MIN_NAME_WIDTH: usize = 24;
/// With fewer lines, one table is shown at a time.
const LINES_FOR_BOTH: u16 = 10;

pub struct Screen {
    /// The latest report, or why there is none. Old figures are never left standing.
    pub report: Result<Report, String>,
    sort: Column,
    is_reversed: bool,
    /// Each host has a row for each namespace that it uses.
    pub is_by_namespace: bool,
    /// The namespaces, and the hosts.
    panes: [Pane; 2],
    focus: usize,
}

#[derive(Clone, Copy, Default)]
struct Pane {
    first_row: usize,
    rows_shown: usize,
}

impl Screen {
    pub fn new(sort: Column) -> Self {
        let report = Err("measuring".to_owned());
        Self {
            report,
            sort,
            is_reversed: false,
            is_by_namespace: false,
            panes: Default::default(),
            focus: 0,
        }
    }

    pub fn press(&mut self, key: KeyCode) {
        let Pane { first_row, rows_shown } = &mut self.panes[self.focus];
        let all = Column::value_variants();
        let beside = |step| all[(self.sort as usize + step) % all.len()];
        match key {
            KeyCode::Tab | KeyCode::BackTab => self.focus = 1 - self.focus,
            KeyCode::Up | KeyCode::Char('k') => *first_row = first_row.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => *first_row = first_row.saturating_add(1),
            KeyCode::PageUp => *first_row = first_row.saturating_sub(*rows_shown),
            KeyCode::PageDown | KeyCode::Char(' ') => {
                *first_row = first_row.saturating_add(*rows_shown);
            }
            KeyCode::Home | KeyCode::Char('g') => *first_row = 0,
            KeyCode::End | KeyCode::Char('G') => *first_row = usize::MAX,
            KeyCode::Left | KeyCode::Char('<') => self.sort = beside(all.len() - 1),
            KeyCode::Right | KeyCode::Char('>') => self.sort = beside(1),
            KeyCode::Char('r') => self.is_reversed = !self.is_reversed,
            KeyCode::Char('n') => self.is_by_namespace = !self.is_by_namespace,
            _ => {}
        }
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let Rect { width, height, .. } = frame.area();
        if let Ok(report) = &mut self.report {
            self.sort.sort(self.is_reversed, report);
        }
        let mut lines = self.lines(width.into(), height);
        if height >= LINES_FOR_BOTH {
            lines.resize(usize::from(height) - 1, Line::default());
            lines.push(KEYS.dim().into());
        }
        for (line, area) in lines.into_iter().zip(frame.area().rows()) {
            frame.render_widget(line, area);
        }
    }

    fn lines(&mut self, width: usize, height: u16) -> Vec<Line<'static>> {
        let report = match &self.report {
            Ok(report) => report,
            Err(notice) => {
                let notice = Vec::from_iter(printable(notice).chars());
                let lines = notice.chunks(width.max(1));
                return lines.map(|it| String::from_iter(it).into()).collect();
            }
        };
        let mut head = Line::from(columns::summary(report).bold());
        if let offline @ 1.. = report.namespaces.iter().filter(|row| row.is_offline).count() {
            head.spans.insert(0, format!("{offline} OFFLINE  ").red().bold());
        }
        let (tables, mut room) = (report.tables(self.is_by_namespace), [0; 2]);
        if height < LINES_FOR_BOTH {
            room[self.focus] = usize::from(height).saturating_sub(1);
        } else {
            // Hosts get a third, and what the namespaces don't need.
            let all = usize::from(height) - 2;
            let spare = all.saturating_sub(report.namespaces.len() + 2);
            room[1] = (tables[1].len() + 1).min(spare.max(all / 3));
            room[0] = all - room[1];
        }
        let mut lines = vec![head];
        for (index, rows) in tables.into_iter().enumerate() {
            let rows_shown = room[index].saturating_sub(1);
            let first_row = self.panes[index].first_row.min(rows.len().saturating_sub(rows_shown));
            self.panes[index] = Pane { first_row, rows_shown };
            let mut table = self.table(index, rows, width);
            table.push(Line::default());
            lines.extend(table.into_iter().take(room[index]));
        }
        lines
    }

    fn table(&self, index: usize, rows: &[Row], width: usize) -> Vec<Line<'static>> {
        let Pane { first_row, rows_shown } = self.panes[index];
        let shown = &rows[first_row..rows.len().min(first_row + rows_shown)];

        let count = (width.saturating_sub(MIN_NAME_WIDTH) / WIDTH).clamp(1, IMPORTANCE.len());
        let mut figures = IMPORTANCE[..count].to_vec();
        if self.sort != Column::Name && !figures.contains(&self.sort) {
            figures[count - 1] = self.sort;
        }
        figures.sort_by_key(|&column| column as usize);
        let name_width = width.saturating_sub(count * WIDTH);

        let kind = ["NAMESPACES", "HOSTS"][index];
        let title = match shown.len() {
            count if count == rows.len() => format!("{kind} {count}"),
            count => format!("{kind} {}-{}/{}", first_row + 1, first_row + count, rows.len()),
        };
        let mark = |column| match (column == self.sort, self.is_reversed) {
            (false, _) => "",
            (true, false) => "▼",
            (true, true) => "▲",
        };
        let mut header = fit(&format!("{title}{}", mark(Column::Name)), name_width);
        for &column in &figures {
            header += &format!("{:>WIDTH$}", format!("{}{column}", mark(column)));
        }
        let style = if index == self.focus { Style::new().reversed() } else { Style::new() };
        let header = Line::from(header).style(style.bold().underlined());

        let line = |row: &Row| {
            let mut name = printable(&row.name);
            let path = printable(row.path.as_deref().unwrap_or_default());
            if cells(&name) + 2 + cells(&path) < name_width {
                name += &format!("  {path}");
            }
            let figure = |it: &Column| format!("{:>WIDTH$}", it.text(&row.rates, row.media_errors));
            let rest = match &row.state {
                Some(state) => format!(" {}", printable(state)),
                None => figures.iter().map(figure).collect(),
            };
            let line = Line::from(fit(&name, name_width) + &rest);
            match row.media_errors {
                _ if row.is_offline => line.red(),
                0 => line,
                1.. => line.yellow(),
            }
        };
        [header].into_iter().chain(shown.iter().map(line)).collect()
    }
}

fn cells(text: &str) -> usize {
    Span::raw(text).width()
}

/// `text` in exactly `width` cells. Names differ at their ends, so it is the start that goes.
fn fit(text: &str, width: usize) -> String {
    let mut shown = text.to_owned();
    let mut rest = text.chars();
    while cells(&shown) > width && rest.next().is_some() {
        shown = format!("…{}", rest.as_str());
    }
    shown.clone() + &" ".repeat(width.saturating_sub(cells(&shown)))
}

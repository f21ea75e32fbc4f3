//! Line charts in SVG.

use std::fmt::{self, Display, Formatter};

use farblock_fabric::printable;

const LEFT: f64 = 64.;
const RIGHT: f64 = 520.;
const TOP: f64 = 16.;
const BOTTOM: f64 = 296.;

/// Colours that stay apart for colour-blind readers. Dashes tell further lines apart.
const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"];
const DASHES: [&str; 3] = ["none", "7 3", "2 3"];

pub struct Chart {
    pub title: String,
    pub x_title: &'static str,
    /// Positions on the horizontal axis, from zero to its end, and their labels.
    pub x_ticks: Vec<(f64, String)>,
    pub y_axis: Axis,
    /// Each point has a dot, which shows its value when it is pointed at.
    pub has_dots: bool,
    pub lines: Vec<Line>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    /// Nanoseconds, on a logarithmic scale.
    Latency,
    /// From zero, on a linear one.
    Amount,
}

pub struct Line {
    pub name: String,
    pub points: Vec<Point>,
}

pub struct Point {
    pub x: f64,
    pub y: f64,
    /// The text beside the point.
    pub label: String,
}

pub fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '<' | '>' | '&' | '"' | '\'' => format!("&#{};", u32::from(c)),
        _ => c.into(),
    };
    printable(text).chars().map(escape).collect()
}

/// 1, 2, 5, 10, 20 and so on.
fn round_numbers() -> impl Iterator<Item = f64> {
    (0..20).flat_map(|power| [1., 2., 5.].map(|digit| digit * 10f64.powi(power)))
}

/// Round steps from zero to at least `most`.
pub fn ticks(most: f64, name: impl Fn(f64) -> String) -> Vec<(f64, String)> {
    let step = round_numbers().find(|step| step * 6. >= most).unwrap_or(most);
    let count = (most / step).ceil().max(1.) as u32;
    (0..=count).map(|index| f64::from(index) * step).map(|at| (at, name(at))).collect()
}

pub fn amount(value: f64) -> String {
    let prefixes = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (scale, prefix) = prefixes.into_iter().find(|it| value >= it.0).unwrap_or((1., ""));
    format!("{}{prefix}", value / scale)
}

pub fn duration(nanoseconds: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let (scale, unit) = units.into_iter().find(|it| nanoseconds >= it.0).unwrap_or((1., "ns"));
    let value = nanoseconds / scale;
    let precision = match value {
        ..10. => 100.,
        ..100. => 10.,
        _ => 1.,
    };
    format!("{} {unit}", (value * precision).round() / precision)
}

impl Chart {
    /// `None` if it has no points.
    fn y_ticks(&self) -> Option<Vec<(f64, String)>> {
        let all = || self.lines.iter().flat_map(|line| &line.points).map(|it| it.y);
        let (least, most) = (all().reduce(f64::min)?, all().fold(1., f64::max));
        if self.y_axis == Axis::Amount {
            return Some(ticks(most, amount));
        }
        let low = round_numbers().take_while(|&it| it <= least).last().unwrap_or(1.);
        let high = round_numbers().find(|&it| it > most)?;
        let shown = round_numbers().filter(|tick| (low..=high).contains(tick));
        Some(shown.map(|tick| (tick, duration(tick))).collect())
    }
}

impl Display for Chart {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(y_ticks) = self.y_ticks() else { return Ok(()) };
        let (low, high) = (y_ticks[0].0, y_ticks[y_ticks.len() - 1].0);
        let x_end = self.x_ticks.last().map_or(1., |tick| tick.0);
        let x = |value: f64| LEFT + (RIGHT - LEFT) * value / x_end;
        let height = |value: f64| match self.y_axis {
            Axis::Latency => (value.max(low) / low).ln() / (high / low).ln(),
            Axis::Amount => value / high,
        };
        let y = |value: f64| BOTTOM - (BOTTOM - TOP) * height(value);

        let title = escaped(&self.title);
        writeln!(f, "<figure><figcaption>{title}</figcaption>")?;
        writeln!(f, r#"<svg viewBox="0 0 560 340" role="img" aria-label="{title}">"#)?;
        for (tick, name) in &y_ticks {
            let (y, x) = (y(*tick), LEFT - 8.);
            writeln!(f, r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#)?;
            writeln!(f, r#"<text x="{x}" y="{y:.1}" dy="4" text-anchor="end">{name}</text>"#)?;
        }
        let centred = |f: &mut Formatter<'_>, x: f64, below: f64, text: &str| {
            let y = BOTTOM + below;
            writeln!(f, r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{text}</text>"#)
        };
        for (tick, name) in &self.x_ticks {
            writeln!(f, r#"<path class="grid" d="M{:.1} {TOP}V{BOTTOM}"/>"#, x(*tick))?;
            centred(f, x(*tick), 18., name)?;
        }
        centred(f, (LEFT + RIGHT) / 2., 38., self.x_title)?;

        let stroke = |index: usize| {
            let (colour, dash) = (index % COLOURS.len(), index / COLOURS.len() % DASHES.len());
            format!(r#"color="{}" stroke-dasharray="{}""#, COLOURS[colour], DASHES[dash])
        };
        for (index, line) in self.lines.iter().enumerate() {
            write!(f, r#"<g {}><polyline points=""#, stroke(index))?;
            line.points.iter().try_for_each(|it| write!(f, "{:.1},{:.1} ", x(it.x), y(it.y)))?;
            writeln!(f, r#""/>"#)?;
            for point in line.points.iter().filter(|_| self.has_dots) {
                let (x, y, label) = (x(point.x), y(point.y), escaped(&point.label));
                let (name, value) = (escaped(&line.name), duration(point.y));
                write!(f, r#"<circle cx="{x:.1}" cy="{y:.1}" r="3">"#)?;
                write!(f, "<title>{name}: {value}</title></circle>")?;
                writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" dx="6" dy="12">{label}</text>"#)?;
            }
            writeln!(f, "</g>")?;
        }
        writeln!(f, "</svg><ul>")?;
        for (index, line) in self.lines.iter().enumerate() {
            write!(f, r#"<li><svg viewBox="0 0 24 8" {}>"#, stroke(index))?;
            writeln!(f, r#"<polyline points="0,4 24,4"/></svg>{}</li>"#, escaped(&line.name))?;
        }
        writeln!(f, "</ul></figure>")
    }
}

//! The results, as a Markdown table.

use crate::work::{Sample, Work};

pub fn print_head() {
    println!("| Work | Contender | IOPS | Spread | GB/s | p99, µs | Ratio | To the second |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
}

/// A ratio is the median, over the rounds, of a contender's IOPS over the first's in that round.
pub fn print_rows(work: &Work, results: &[(String, Vec<Sample>)]) {
    let mut label = work.to_string();
    for (name, samples) in results {
        let rates = sorted(samples.iter().map(|sample| sample.iops));
        let iops = median(&rates);
        let spread = (rates[rates.len() - 1] - rates[0]) / iops * 100.0;
        let tails = sorted(samples.iter().filter_map(|sample| sample.p99_micros));
        let p99 = if tails.is_empty() { String::new() } else { format!("{:.0}", median(&tails)) };
        let ratio_to = |other: &[Sample]| {
            median(&sorted(samples.iter().zip(other).map(|(a, b)| a.iops / b.iops)))
        };
        let ratio = ratio_to(&results[0].1);
        let second = if results.len() > 2 {
            format!("{:.2}", ratio_to(&results[1].1))
        } else {
            String::new()
        };
        let (thousands, speed) = (iops / 1e3, iops * work.bytes as f64 / 1e9);
        println!(
            "| {label} | {name} | {thousands:.1}k | {spread:.0}% | {speed:.2} | {p99} | {ratio:.2} | {second} |"
        );
        label.clear();
    }
}

pub fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

pub fn median(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[test]
fn the_median_of_an_even_count_lies_between_the_middle_two() {
    assert_eq!(median(&sorted([9.0, 1.0, 2.0].into_iter())), 2.0);
    assert_eq!(median(&sorted([9.0, 1.0, 2.0, 4.0].into_iter())), 3.0);
}

//! Numbers in four characters and a prefix, as fio writes them.

pub fn decimal(value: f64) -> String {
    scaled(value, 1000., ["", "k", "M", "G", "T", "P"])
}

pub fn binary(value: f64) -> String {
    scaled(value, 1024., ["", "Ki", "Mi", "Gi", "Ti", "Pi"])
}

fn scaled(mut value: f64, base: f64, prefixes: [&str; 6]) -> String {
    let mut power = 0;
    while value >= 9999.5 && power + 1 < prefixes.len() {
        (value, power) = (value / base, power + 1);
    }
    let decimals = match value {
        _ if power == 0 => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", prefixes[power])
}

#[test]
fn numbers_read_as_in_fio() {
    assert_eq!(binary(6_674_962.), "6519Ki");
    assert_eq!(decimal(6_674_962.), "6675k");
    assert_eq!(binary(540_672.), "528Ki");
    assert_eq!(decimal(54_321.), "54.3k");
    assert_eq!(decimal(1629.), "1629");
}

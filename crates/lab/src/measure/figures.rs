//! Measured values as text.

/// A ratio, as `12.3x`.
pub fn times(ratio: f64) -> String {
    format!("{}x", digits(ratio))
}

/// A time, in the unit that suits it.
pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{} s", digits(seconds)),
        0.001.. => format!("{} ms", digits(seconds * 1e3)),
        _ => format!("{} µs", digits(seconds * 1e6)),
    }
}

/// A size, as `12.3 MB` or `450 kB`.
pub fn size(bytes: f64) -> String {
    match bytes {
        1e6.. => format!("{} MB", digits(bytes / 1e6)),
        _ => format!("{} kB", digits(bytes / 1e3)),
    }
}

/// With at least three significant digits, from 1 up.
pub fn digits(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

/// A count below a million, as `5,000`.
pub fn thousands(count: u32) -> String {
    match (count / 1000, count % 1000) {
        (0, units) => units.to_string(),
        (thousands, units) => format!("{thousands},{units:03}"),
    }
}

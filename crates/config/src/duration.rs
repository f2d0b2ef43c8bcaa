//! Durations in the syntax of Go's `time.ParseDuration`, such as `1m30s` or `0.5s`.

use std::time::Duration;

const SECOND: u128 = 1_000_000_000;

/// What is wrong with a duration.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message explains it")]
pub enum Invalid {
    #[error("not a duration; write a number and a unit, as in 500ms, 30s or 1m30s")]
    Syntax,
    #[error("a number has no unit; add one of ns, us, ms, s, m and h, as in 30s")]
    MissingUnit,
    #[error("{0:?} is not a unit; use one of ns, us, ms, s, m and h")]
    UnknownUnit(String),
    #[error("a duration cannot be negative; remove the minus sign")]
    Negative,
    #[error("too long; the most is 2562047h")]
    TooLong,
}

/// Reads a duration as Go does.
pub fn parse(text: &str) -> Result<Duration, Invalid> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let mut nanos = term(&mut rest)?;
    while !rest.is_empty() {
        nanos = nanos.saturating_add(term(&mut rest)?);
    }
    if text.starts_with('-') && nanos != 0 {
        return Err(Invalid::Negative);
    }
    // Go's limit, which also keeps sums with an `Instant` from overflowing.
    let nanos = i64::try_from(nanos).map_err(|_| Invalid::TooLong)?;
    Ok(Duration::from_nanos(nanos.unsigned_abs()))
}

/// As Go prints it.
pub(crate) fn print(duration: Duration) -> String {
    let seconds = duration.as_secs();
    if seconds == 0 {
        return if duration.is_zero() { "0s".into() } else { format!("{duration:?}") };
    }
    let rest = match Duration::new(seconds % 60, duration.subsec_nanos()) {
        rest if rest.subsec_nanos() == 0 => rest.as_secs().to_string(),
        rest => {
            format!("{}.{:09}", rest.as_secs(), rest.subsec_nanos()).trim_end_matches('0').into()
        }
    };
    match (seconds / 3600, seconds / 60 % 60) {
        (0, 0) => format!("{rest}s"),
        (0, minutes) => format!("{minutes}m{rest}s"),
        (hours, minutes) => format!("{hours}h{minutes}m{rest}s"),
    }
}

/// Takes one number and its unit, and gives them in nanoseconds, rounded down.
fn term(rest: &mut &str) -> Result<u128, Invalid> {
    let whole = take(rest, |c| c.is_ascii_digit());
    let mut fraction = "";
    if let Some(after_point) = rest.strip_prefix('.') {
        *rest = after_point;
        fraction = take(rest, |c| c.is_ascii_digit());
    }
    if whole.is_empty() && fraction.is_empty() {
        return Err(Invalid::Syntax);
    }
    let unit = match take(rest, |c| c != '.' && !c.is_ascii_digit()) {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => 1_000_000,
        "s" => SECOND,
        "m" => 60 * SECOND,
        "h" => 3600 * SECOND,
        "" => return Err(Invalid::MissingUnit),
        other => return Err(Invalid::UnknownUnit(other.to_owned())),
    };
    let whole = digits(whole).fold(0, |sum: u128, d| sum.saturating_mul(10).saturating_add(d));
    let fraction = digits(fraction).rfold(0, |carry, digit| (digit * unit + carry) / 10);
    Ok(whole.saturating_mul(unit).saturating_add(fraction))
}

fn take<'a>(rest: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let taken;
    (taken, *rest) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
    taken
}

fn digits(number: &str) -> impl DoubleEndedIterator<Item = u128> {
    number.bytes().map(|digit| u128::from(digit - b'0'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, nanos) in [
            ("0", 0),
            ("-0", 0),
            ("-0s", 0),
            ("+5s", 5_000_000_000),
            ("5.s", 5_000_000_000),
            (".5ms", 500_000),
            ("1.004s", 1_004_000_000),
            ("1µs1μs1us", 3_000),
            ("1s1h", 3_601_000_000_000),
            ("1.9ns", 1),
            ("0.100000000000000000000000000000000000000000001h", 360_000_000_000),
            ("2562047h47m16.854775807s", i64::MAX.unsigned_abs()),
        ] {
            assert_eq!(parse(text), Ok(Duration::from_nanos(nanos)), "{text}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (text, error) in [
            ("", Invalid::Syntax),
            ("-", Invalid::Syntax),
            (".s", Invalid::Syntax),
            (" 1s", Invalid::Syntax),
            ("30", Invalid::MissingUnit),
            ("1m30", Invalid::MissingUnit),
            ("1.2.3s", Invalid::MissingUnit),
            ("1d", Invalid::UnknownUnit("d".into())),
            ("1 s", Invalid::UnknownUnit(" s".into())),
            ("-1s", Invalid::Negative),
            ("2562047h47m16.854775808s", Invalid::TooLong),
            ("999999999999999999999999999999999999999999h1h", Invalid::TooLong),
        ] {
            assert_eq!(parse(text), Err(error), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn reads_back_what_go_prints(nanos in 0..=i64::MAX.unsigned_abs(), shift in 0..63) {
            let duration = Duration::from_nanos(nanos >> shift);
            let (s, fraction) = (duration.as_secs(), duration.subsec_nanos());
            let text = format!("{}h{}m{}.{fraction:09}s", s / 3600, s / 60 % 60, s % 60);
            prop_assert_eq!(parse(&text), Ok(duration));
            prop_assert_eq!(parse(&print(duration)), Ok(duration));
        }

        #[test]
        fn terms_add_up(terms in prop::collection::vec(r"[0-9]{1,5}(\.[0-9]{0,30})?([num]?s|m|h)", 1..6)) {
            let sum = terms.iter().map(|term| parse(term).unwrap()).sum();
            prop_assert_eq!(parse(&terms.concat()), Ok(sum));
        }

        #[test]
        fn a_stray_character_is_refused(before in "[0-9.smhµ+-]{0,50}", stray in "[^0-9.nusmhµμ+-]", after in ".{0,9}") {
            prop_assert!(parse(&[before, stray, after].concat()).is_err());
        }
    }
}

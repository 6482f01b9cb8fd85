//! Formats times, sizes, percentages and ratios for display.
//!
//! Each threshold is the smallest value that rounds up to the next unit or precision, such as 9.995 for 10.0.

/// Formats `value` with three significant digits, or more if its integer part has more. It has at most two decimals.
pub fn format_significant_digits(value: f64) -> String {
    let decimals = match value.abs() {
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

/// Formats a duration of `seconds` in µs, ms or s.
pub fn format_seconds(seconds: f64) -> String {
    match seconds {
        0.0 => "0".to_owned(),
        ..0.9995e-3 => format!("{} µs", format_significant_digits(seconds * 1e6)),
        ..0.9995 => format!("{} ms", format_significant_digits(seconds * 1e3)),
        _ => format!("{} s", format_significant_digits(seconds)),
    }
}

/// Formats a duration of `microseconds` in µs, ms or s.
pub fn format_microseconds(microseconds: f64) -> String {
    format_seconds(microseconds / 1e6)
}

/// Formats a size of `bytes` with a binary unit.
pub fn format_bytes(bytes: f64) -> String {
    bytesize::ByteSize(bytes as u64).to_string()
}

/// Formats `fraction` as a percentage, with one decimal below 10%.
pub fn format_percent(fraction: f64) -> String {
    let decimals = usize::from(fraction.abs() < 0.0995);
    format!("{:.decimals$}%", fraction * 100.0)
}

/// Formats `ratio` as a factor, such as `1.25×`.
pub fn format_factor(ratio: f64) -> String {
    format!("{}×", format_significant_digits(ratio))
}

/// Formats `ratio` as a signed percentage change, such as `+25%`.
pub fn format_change(ratio: f64) -> String {
    format!("{}{}", if ratio < 1.0 { '-' } else { '+' }, format_percent((ratio - 1.0).abs()))
}

/// Formats `count` and `noun`, which is made plural unless `count` is 1.
pub fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_carries_into_the_next_unit() {
        assert_eq!(
            [0.00099999, 0.009999, 0.1234, 1234.0].map(format_seconds),
            ["1.00 ms", "10.0 ms", "123 ms", "1234 s"]
        );
        assert_eq!([0.5, 0.987, 1.25, 4.0].map(format_change), ["-50%", "-1.3%", "+25%", "+300%"]);
    }
}

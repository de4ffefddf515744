//! Dates and times, as seconds since 1970 in UTC.

use chrono::{Datelike, FixedOffset, NaiveDate, NaiveTime, Timelike};

const PLAIN: [&str; 13] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d.%m.%y",
    "%d %B %Y",
    "%d %B %y",
    "%d-%B-%Y",
    "%d-%B-%y",
    "%B %d, %Y",
    "%B %d %Y",
    "%A, %B %d, %Y",
    "%A, %d %B %Y",
];
/// With the day first, and with the month first.
const ORDERED: [[&str; 3]; 2] = [["%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y"], ["%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y"]];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

/// A time alone counts from midnight.
pub fn parse(text: &str, is_day_first: bool) -> Option<f64> {
    let dated = |format: &&str| {
        let (date, rest) =
            NaiveDate::parse_and_remainder(text, format).ok().filter(|own| own.0.year() >= 1000)?;
        let time =
            if rest.is_empty() { 0.0 } else { time(rest.strip_prefix(['T', 't', ' ', ','])?.trim_start())? };
        Some(date.and_time(NaiveTime::MIN).and_utc().timestamp() as f64 + time)
    };
    PLAIN.iter().chain(&ORDERED[usize::from(!is_day_first)]).find_map(dated).or_else(|| time(text))
}

/// Whether the order of day and month could matter.
pub fn may_have_two_readings(text: &str) -> bool {
    text.bytes().take(3).any(|byte| matches!(byte, b'/' | b'-'))
}

fn time(text: &str) -> Option<f64> {
    let (time, zone) = TIMES.iter().find_map(|format| NaiveTime::parse_and_remainder(text, format).ok())?;
    let offset = match zone.trim() {
        "" | "Z" | "z" | "UTC" | "utc" | "GMT" => 0,
        // Databases leave out the minutes.
        zone if zone.len() == 3 && zone.starts_with(['+', '-']) => zone.parse::<i32>().ok()? * 3600,
        zone => zone.parse::<FixedOffset>().ok()?.local_minus_utc(),
    };
    Some(f64::from(time.num_seconds_from_midnight()) - f64::from(offset) + f64::from(time.nanosecond()) / 1e9)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_time() {
        for text in
            ["2013-01-05", "2013/1/5", "5.1.2013", "05/01/2013", "5/1/13", "05-JAN-13", "January 5, 2013"]
        {
            assert_eq!(parse(text, true), Some(1357344000.0), "{text}");
        }
        for text in [
            "2013-01-05T13:30:00Z",
            "2013-01-05 14:30:00.000+01:00",
            "1/5/2013 1:30 PM",
            "2013-01-05 08:30-05",
        ] {
            assert_eq!(parse(text, false), Some(1357392600.0), "{text}");
        }
        assert_eq!(parse("01:30", true), Some(5400.0));
        for text in ["2013-02-30", "13/13/2013", "1.2.3.4", "2013-01-05 at noon", "may"] {
            assert_eq!(parse(text, true), None, "{text}");
        }
    }
}

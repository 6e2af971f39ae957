//! The forms that values take in UCX's variables.

use std::ops::RangeInclusive;
use std::time::Duration;

/// How one kind of value is written. `parse` gets trimmed lower case, and accepts what `show` gives.
pub trait Syntax<T> {
    fn parse(&self, text: &str) -> Option<T>;
    fn show(&self, value: &T) -> String;
    /// Completes "set it to".
    fn accepts(&self) -> String;

    /// Also accepts `word`, for `value`. The value is still shown in its own form.
    fn or(self, word: &'static str, value: T) -> Or<Self, T>
    where
        Self: Sized,
    {
        Or(self, word, value)
    }
}

pub struct Or<S, T>(S, &'static str, T);

impl<T: Clone, S: Syntax<T>> Syntax<T> for Or<S, T> {
    fn parse(&self, text: &str) -> Option<T> {
        (text == self.1)
            .then(|| self.2.clone())
            .or_else(|| self.0.parse(text))
    }

    fn show(&self, value: &T) -> String {
        let shown = self.0.show(value);
        if self.0.parse(&shown).is_some() {
            shown
        } else {
            self.1.into()
        }
    }

    fn accepts(&self) -> String {
        format!("{}, or {}", self.0.accepts(), self.1)
    }
}

/// A value, or `auto` for the library's choice.
pub struct Auto<S>(pub S);

impl<T, S: Syntax<T>> Syntax<Option<T>> for Auto<S> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if text == "auto" {
            Some(None)
        } else {
            self.0.parse(text).map(Some)
        }
    }

    fn show(&self, value: &Option<T>) -> String {
        value
            .as_ref()
            .map_or("auto".into(), |value| self.0.show(value))
    }

    fn accepts(&self) -> String {
        format!("{}, or auto", self.0.accepts())
    }
}

/// A whole number. As in UCX, `k` is 1024, and `0x` starts hexadecimal.
pub struct Number<T>(pub RangeInclusive<T>);

impl<T: TryFrom<u64> + PartialOrd + std::fmt::Display> Syntax<T> for Number<T> {
    fn parse(&self, text: &str) -> Option<T> {
        let number = match text.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            // `parse_size` would round a fraction without a unit.
            None if text.contains('.') && text.parse::<f64>().is_ok() => None,
            // `parse_size` can overflow on more digits than any `u64` has.
            None if text.bytes().filter(u8::is_ascii_digit).count() > 20 => None,
            None => parse_size::Config::new()
                .with_binary()
                .parse_size(text)
                .ok(),
        };
        T::try_from(number?).ok().filter(|n| self.0.contains(n))
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn accepts(&self) -> String {
        format!("a number from {} to {}", self.0.start(), self.0.end())
    }
}

/// A P_Key. UCX insists on `0x`, since `8001` could be read either way.
pub struct Hex;

impl Syntax<u16> for Hex {
    fn parse(&self, text: &str) -> Option<u16> {
        u16::from_str_radix(text.strip_prefix("0x")?, 16).ok()
    }

    fn show(&self, value: &u16) -> String {
        format!("{value:#x}")
    }

    fn accepts(&self) -> String {
        "a number from 0x0 to 0xffff, with the 0x".into()
    }
}

/// A time. A bare number is seconds, and `m` is minutes.
pub struct Time(pub RangeInclusive<Duration>);

impl Syntax<Duration> for Time {
    fn parse(&self, text: &str) -> Option<Duration> {
        const UNITS: [(&str, f64); 7] = [
            ("ns", 1.0),
            ("us", 1e3),
            ("µs", 1e3),
            ("ms", 1e6),
            ("s", 1e9),
            ("m", 6e10),
            ("", 1e9),
        ];
        let (number, unit) = UNITS
            .iter()
            .find_map(|(name, unit)| Some((text.strip_suffix(name)?, unit)))?;
        let nanoseconds = number.trim().parse::<f64>().ok()? * unit;
        let time = Duration::from_nanos(nanoseconds.round() as u64);
        (nanoseconds >= 0.0 && self.0.contains(&time)).then_some(time)
    }

    fn show(&self, value: &Duration) -> String {
        format!("{value:?}").replace('µ', "u")
    }

    fn accepts(&self) -> String {
        let [least, most] = [self.0.start(), self.0.end()].map(|end| self.show(end));
        format!("a time from {least} to {most}, such as 1ms, 2s or 5m")
    }
}

/// UCX's list of SRQ topologies. The value is true if the list allows only a cyclic SRQ.
pub struct Topologies;

impl Syntax<bool> for Topologies {
    fn parse(&self, text: &str) -> Option<bool> {
        text.split(',')
            .try_fold(true, |only_cyclic, kind| match kind.trim() {
                "cyclic" => Some(only_cyclic),
                "list" | "cyclic_emulated" => Some(false),
                _ => None,
            })
    }

    fn show(&self, cyclic: &bool) -> String {
        if *cyclic { "cyclic" } else { "list" }.into()
    }

    fn accepts(&self) -> String {
        "list, cyclic or cyclic_emulated, or several with commas".into()
    }
}

/// One of a few words. The first that stands for a value is the one shown.
pub struct Words<T: 'static>(pub &'static [(&'static str, T)]);

pub const FLAG: Words<bool> = Words(&[
    ("y", true),
    ("n", false),
    ("yes", true),
    ("no", false),
    ("on", true),
    ("off", false),
    ("1", true),
    ("0", false),
    ("try", true),
]);

/// A flag for what the adapter may lack, where `y` is a demand. `try` leaves it off.
pub struct Offload;

impl Syntax<bool> for Offload {
    fn parse(&self, text: &str) -> Option<bool> {
        Some(FLAG.parse(text)? && text != "try")
    }

    fn show(&self, value: &bool) -> String {
        FLAG.show(value)
    }

    fn accepts(&self) -> String {
        FLAG.accepts()
    }
}

/// A count of retries. As in UCX, more than the adapter's field holds means its largest value.
pub struct Retries;

impl Syntax<u8> for Retries {
    fn parse(&self, text: &str) -> Option<u8> {
        let count = Number(0..=u64::MAX).or("inf", 7).parse(text)?;
        Some(count.min(7) as u8)
    }

    fn show(&self, value: &u8) -> String {
        value.to_string()
    }

    fn accepts(&self) -> String {
        "a number from 0 to 7, or inf".into()
    }
}

impl<T: Clone + PartialEq> Syntax<T> for Words<T> {
    fn parse(&self, text: &str) -> Option<T> {
        let (_, value) = self.0.iter().find(|(word, _)| *word == text)?;
        Some(value.clone())
    }

    fn show(&self, value: &T) -> String {
        let found = self.0.iter().find(|(_, known)| known == value);
        found.map_or("", |(word, _)| word).into()
    }

    fn accepts(&self) -> String {
        let words: Vec<_> = self.0.iter().map(|(word, _)| *word).collect();
        format!("one of {}", words.join(", "))
    }
}

/// The bytes that arrive inside a completion. UCX takes any size, and gets the next that exists.
pub struct Inline;

impl Syntax<usize> for Inline {
    fn parse(&self, text: &str) -> Option<usize> {
        let bytes = Number(0..=usize::MAX).parse(text)?;
        Some(bytes.min(64).next_multiple_of(32))
    }

    fn show(&self, value: &usize) -> String {
        value.to_string()
    }

    fn accepts(&self) -> String {
        "0, 32 or 64".into()
    }
}

/// The low bits of LIDs: numbers and ranges, separated by commas.
pub struct PathBits;

impl Syntax<Vec<u8>> for PathBits {
    fn parse(&self, text: &str) -> Option<Vec<u8>> {
        let mut bits = Vec::new();
        for item in text.split(',') {
            let (from, to) = item.split_once('-').unwrap_or((item, item));
            let [from, to] = [from, to].map(|end| Number(0..=127_u8).parse(end.trim()));
            bits.extend(from?..=to.filter(|&to| Some(to) >= from)?);
        }
        Some(bits)
    }

    fn show(&self, value: &Vec<u8>) -> String {
        value
            .iter()
            .map(u8::to_string)
            .collect::<Vec<_>>()
            .join(",")
    }

    fn accepts(&self) -> String {
        "numbers and ranges from 0 to 127, such as 0,2-3".into()
    }
}

//! Jinja as `transformers` sets it up for chat templates.

use std::time::SystemTime;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value, filters, tests};

const WEEKDAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

/// It puts `mark` before and after the text of each `generation` block.
pub fn environment(mark: String) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |cause: String| Err::<String, _>(failure(cause)));
    jinja.add_function("strftime_now", |format: String| {
        strftime(&format, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
    });
    jinja.add_filter("generation", move |text: String| format!("{mark}{text}{mark}"));
    jinja.add_filter("tojson", tojson);
    // Python cannot iterate over `None`, which is what a template is given for its tools.
    jinja.add_test("iterable", |value: &Value| !value.is_none() && tests::is_iterable(value));
    Ok(jinja)
}

/// Python's Jinja reads every line ending as a line feed. A `generation` block becomes a filter.
pub fn adapted(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let tags = source.split("{%").map(|rest| {
        match rest.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => rest.replacen("generation", "filter generation", 1),
            Some("endgeneration") => rest.replacen("endgeneration", "endfilter", 1),
            _ => rest.into(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// The time in UTC, so many `seconds` after 1970 began.
pub fn strftime(format: &str, seconds: u64) -> Result<String, Error> {
    let days = seconds / 86_400;
    let (year, month, day) = date(days);
    let (month_name, weekday) = (MONTHS[month - 1], WEEKDAYS[days as usize % 7]);
    let (mut text, mut rest) = (String::new(), format);
    while let Some((before, after)) = rest.split_once('%') {
        let (width, after) = after.strip_prefix('-').map_or((2, after), |it| (0, it));
        let mut letters = after.chars();
        text += before;
        text += &match letters.next().unwrap_or('%') {
            'Y' => year.to_string(),
            'y' => format!("{:0width$}", year % 100),
            'm' => format!("{month:0width$}"),
            'd' => format!("{day:0width$}"),
            'H' => format!("{:0width$}", seconds / 3600 % 24),
            'M' => format!("{:0width$}", seconds / 60 % 60),
            'S' => format!("{:0width$}", seconds % 60),
            'B' => month_name.into(),
            'b' => month_name[..3].into(),
            'A' => weekday.into(),
            'a' => weekday[..3].into(),
            '%' => "%".into(),
            other => return Err(failure(format!("this example's strftime_now has no %{other}"))),
        };
        rest = letters.as_str();
    }
    Ok(text + rest)
}

/// The year, the month and the day, so many `days` after 1970 began.
fn date(mut days: u64) -> (u64, usize, u64) {
    let (mut year, mut month) = (1970u64, 1);
    loop {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = if month == 12 { (year + 1, 1) } else { (year, month + 1) };
    }
}

/// MiniJinja's own filter also escapes the characters of HTML.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("this example's tojson has no ensure_ascii".into()));
    }
    let escaped = filters::tojson(value, None, options)?.to_string();
    let escapes = [(r"\u003c", "<"), (r"\u003e", ">"), (r"\u0026", "&"), (r"\u0027", "'")];
    let unescape = |part: &str| escapes.iter().fold(part.to_owned(), |part, (from, to)| part.replace(from, to));
    // What follows an escaped backslash is no escape.
    Ok(escaped.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\\"))
}

fn failure(cause: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

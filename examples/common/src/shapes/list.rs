//! A list of products as comma-separated values.

use std::io::Read;
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use csv::StringRecord;

use super::Problem;

const EXTENTS: [&str; 3] = ["m", "n", "k"];
const OPTIONAL: [&str; 3] = ["layout", "suite", "scale"];
const MOST_BYTES: u64 = 16 << 20;

/// Reads a CSV with columns `m`, `n` and `k`, and optionally `layout`, `suite` and `scale`.
pub fn read_csv(source: impl Read) -> Result<Vec<Problem>> {
    let text = read_text(source)?;
    let mut reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut header, mut problems, mut record) = (None::<Header>, Vec::new(), StringRecord::new());
    while reader.read_record(&mut record)? {
        let start = record.position().expect("the reader sets it");
        let with_blank_lines = &text[start.byte() as usize..reader.position().byte() as usize];
        let written = with_blank_lines.trim_start_matches('\n');
        let line = start.line() as usize + with_blank_lines.len() - written.len();
        let place = || format!("line {line} (`{}`)", written.lines().next().unwrap_or_default());

        let is_whole = record.iter().all(|field| is_closed(field, written, header.as_ref()));
        ensure!(is_whole, "{} has a `\"` that is not closed, and would hide the lines after it", place());
        let fields: Vec<&str> = record.iter().map(str::trim).collect();
        if fields.iter().all(|field| field.is_empty()) {
            continue;
        }
        match &header {
            None => header = Some(Header::new(&fields).with_context(place)?),
            Some(header) => {
                let has_spare = fields.iter().skip(header.0.len()).any(|field| !field.is_empty());
                ensure!(!has_spare, "{} has more values than the header has columns", place());
                problems.push(header.problem(&fields).with_context(place)?);
            }
        }
    }
    ensure!(!problems.is_empty(), "it has no rows");
    Ok(problems)
}

/// UTF-8, or what a byte-order mark says. Other bytes become U+FFFD, which does no harm in a note.
fn read_text(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_BYTES, "it is past {} MiB, too long for a list of shapes", MOST_BYTES >> 20);
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!text.contains('\0'), "it is not text, or is UTF-16 with no byte-order mark; save it as CSV in UTF-8");
    // The reader counts lines by `\n`.
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// The reader takes everything up to the next `"` for one field. A note of several lines must end with its quote, and
/// hold no row, as the text between two ditto marks does.
fn is_closed(field: &str, written: &str, header: Option<&Header>) -> bool {
    let is_row = |line: &str| {
        let fields: Vec<&str> = line.split(',').map(str::trim).collect();
        header.is_some_and(|header| EXTENTS.iter().all(|column| header.extent(column, &fields).is_ok()))
    };
    let quoted = || format!("\"{}\"", field.replace('"', "\"\""));
    !field.contains('\n') || (written.contains(&quoted()) && !field.lines().skip(1).any(is_row))
}

/// The columns' names, in lower case.
struct Header(Vec<String>);

impl Header {
    fn new(fields: &[&str]) -> Result<Self> {
        let names: Vec<String> = fields.iter().map(|name| name.to_lowercase()).collect();
        let count = |column| names.iter().filter(|name| *name == column).count();
        for column in EXTENTS {
            ensure!(
                count(column) > 0,
                "the header has no column `{column}`: between commas, it has {fields:?}. \
                 The first line must name the columns, with commas between them and not semicolons or tabs"
            );
        }
        for column in EXTENTS.into_iter().chain(OPTIONAL) {
            ensure!(count(column) < 2, "the header has the column `{column}` more than once");
        }
        Ok(Self(names))
    }

    /// Empty if the list has no such column, or the row ends before it.
    fn value<'a>(&self, column: &str, fields: &[&'a str]) -> Result<&'a str> {
        let value = self.0.iter().zip(fields).find(|(name, _)| *name == column).map_or("", |(_, value)| value);
        ensure!(!value.contains(char::REPLACEMENT_CHARACTER), "{column} is not in UTF-8; save the file as UTF-8");
        Ok(value)
    }

    fn extent(&self, column: &str, fields: &[&str]) -> Result<NonZeroUsize> {
        let value = self.value(column, fields)?;
        value.parse().with_context(|| format!("{column} is `{value}`, and must be a positive number in plain digits"))
    }

    fn problem(&self, fields: &[&str]) -> Result<Problem> {
        let [m, n, k] = EXTENTS.map(|column| self.extent(column, fields));
        let [layout, suite, scale] = OPTIONAL.map(|column| self.value(column, fields));
        Ok(Problem { m: m?, n: n?, k: k?, layout: layout?.parse()?, suite: suite?.into(), scale: scale?.into() })
    }
}

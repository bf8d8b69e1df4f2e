//! The command line of `kindred import`.

use std::path::PathBuf;

use clap::Args;
use kindred_catalog::Result;
use kindred_files::Options;

#[derive(Args)]
pub struct ImportFlags {
    /// The table, as SQL names it; created if it is missing
    pub table: String,
    /// CSV, JSON Lines or Parquet; the first two may be gzipped. `-` is standard input
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// The member to connect to [default: from PGHOST, PGPORT, PGUSER, PGPASSWORD and PGDATABASE]
    #[arg(long)]
    pub url: Option<String>,
    /// For a new table, the columns whose values decide where a row lives
    #[arg(long, value_name = "COLUMNS")]
    pub affinity: Option<String>,
    /// Leave out columns that an existing table does not have
    #[arg(long)]
    pub ignore_extra: bool,
    /// csv, json or parquet [default: by the file's name]
    #[arg(long)]
    format: Option<String>,
    /// Such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// The character between fields, or `tab` [default: one of , ; | and tab, by the first rows]
    #[arg(long, value_name = "CHARACTER")]
    delimiter: Option<String>,
    /// Whether the first row names the columns
    #[arg(long, value_name = "true|false")]
    header: Option<String>,
    /// How many lines stand above the header [default: any title]
    #[arg(long, value_name = "N")]
    skip: Option<String>,
    /// Lines to leave out, such as `2,40`; `none` loads rows that look like units or totals
    #[arg(long, value_name = "LINES")]
    omit: Option<String>,
    /// The one text that means NULL [default: an empty field, and words such as NA where numbers or dates belong]
    #[arg(long, value_name = "TEXT", alias = "null", allow_hyphen_values = true)]
    nulls: Option<String>,
    /// The order of the parts in dates such as 03/04/2024
    #[arg(long, value_name = "dmy|mdy|ymd")]
    dates: Option<String>,
    /// The mark before the decimals in numbers such as 1,234
    #[arg(long, value_name = "point|comma")]
    decimal: Option<String>,
    /// For a new table, columns to keep as they are written
    #[arg(long, value_name = "COLUMNS")]
    text: Option<String>,
}

impl ImportFlags {
    pub fn options(&self) -> Result<Options> {
        let given = [
            ("format", &self.format),
            ("encoding", &self.encoding),
            ("delimiter", &self.delimiter),
            ("header", &self.header),
            ("skip", &self.skip),
            ("omit", &self.omit),
            ("nulls", &self.nulls),
            ("dates", &self.dates),
            ("decimal", &self.decimal),
            ("text", &self.text),
        ];
        let mut options = Options::default();
        for (name, value) in given {
            value.iter().try_for_each(|value| options.set(name, value))?;
        }
        Ok(options)
    }
}

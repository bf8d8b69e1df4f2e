//! The one error type, shaped like PostgreSQL's so that drivers can act on it.

use std::fmt;
use std::ops::Deref;

use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

use crate::{ObjectId, Table};

pub type Result<T, E = SqlError> = std::result::Result<T, E>;

/// A five-character SQLSTATE.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SqlState([u8; 5]);

macro_rules! states {
    ($($name:ident = $code:literal,)*) => {
        impl SqlState {
            $(pub const $name: Self = Self(*$code);)*
        }
    };
}

states! {
    SUCCESSFUL_COMPLETION = b"00000",
    WARNING = b"01000",
    PRIVILEGE_NOT_REVOKED = b"01006",
    PRIVILEGE_NOT_GRANTED = b"01007",
    CONNECTION_FAILURE = b"08006",
    TRANSACTION_RESOLUTION_UNKNOWN = b"08007",
    PROTOCOL_VIOLATION = b"08P01",
    FEATURE_NOT_SUPPORTED = b"0A000",
    INVALID_GRANT_OPERATION = b"0LP01",
    CARDINALITY_VIOLATION = b"21000",
    DATA_EXCEPTION = b"22000",
    STRING_DATA_RIGHT_TRUNCATION = b"22001",
    NUMERIC_VALUE_OUT_OF_RANGE = b"22003",
    NULL_VALUE_NOT_ALLOWED = b"22004",
    INVALID_DATETIME_FORMAT = b"22007",
    DATETIME_FIELD_OVERFLOW = b"22008",
    INVALID_TIME_ZONE_DISPLACEMENT_VALUE = b"22009",
    SUBSTRING_ERROR = b"22011",
    SEQUENCE_GENERATOR_LIMIT_EXCEEDED = b"2200H",
    DIVISION_BY_ZERO = b"22012",
    INTERVAL_FIELD_OVERFLOW = b"22015",
    INVALID_FRAME_OFFSET = b"22013",
    INVALID_ARGUMENT_FOR_NTILE = b"22014",
    INVALID_ARGUMENT_FOR_NTH_VALUE = b"22016",
    INVALID_REGULAR_EXPRESSION = b"2201B",
    INVALID_ARGUMENT_FOR_LOGARITHM = b"2201E",
    INVALID_ARGUMENT_FOR_POWER = b"2201F",
    INVALID_ARGUMENT_FOR_WIDTH_BUCKET = b"2201G",
    INVALID_ROW_COUNT_IN_LIMIT = b"2201W",
    INVALID_ROW_COUNT_IN_OFFSET = b"2201X",
    CHARACTER_NOT_IN_REPERTOIRE = b"22021",
    INVALID_PARAMETER_VALUE = b"22023",
    INVALID_ESCAPE_SEQUENCE = b"22025",
    ARRAY_SUBSCRIPT_ERROR = b"2202E",
    INVALID_TEXT_REPRESENTATION = b"22P02",
    INVALID_BINARY_REPRESENTATION = b"22P03",
    BAD_COPY_FILE_FORMAT = b"22P04",
    UNTRANSLATABLE_CHARACTER = b"22P05",
    RESTRICT_VIOLATION = b"23001",
    NOT_NULL_VIOLATION = b"23502",
    UNIQUE_VIOLATION = b"23505",
    FOREIGN_KEY_VIOLATION = b"23503",
    CHECK_VIOLATION = b"23514",
    ACTIVE_SQL_TRANSACTION = b"25001",
    READ_ONLY_SQL_TRANSACTION = b"25006",
    NO_ACTIVE_SQL_TRANSACTION = b"25P01",
    IN_FAILED_SQL_TRANSACTION = b"25P02",
    IDLE_IN_TRANSACTION_SESSION_TIMEOUT = b"25P03",
    TRANSACTION_TIMEOUT = b"25P04",
    INVALID_SQL_STATEMENT_NAME = b"26000",
    INVALID_AUTHORIZATION_SPECIFICATION = b"28000",
    INVALID_PASSWORD = b"28P01",
    DEPENDENT_OBJECTS_STILL_EXIST = b"2BP01",
    INVALID_CURSOR_NAME = b"34000",
    INVALID_SAVEPOINT_SPECIFICATION = b"3B001",
    INVALID_CATALOG_NAME = b"3D000",
    INVALID_SCHEMA_NAME = b"3F000",
    SERIALIZATION_FAILURE = b"40001",
    // The statement met a row or a definition newer than its snapshot. It is run again, so no client sees this.
    STALE_STATEMENT = b"40K01",
    DEADLOCK_DETECTED = b"40P01",
    INSUFFICIENT_PRIVILEGE = b"42501",
    SYNTAX_ERROR = b"42601",
    INVALID_NAME = b"42602",
    DUPLICATE_COLUMN = b"42701",
    AMBIGUOUS_COLUMN = b"42702",
    UNDEFINED_COLUMN = b"42703",
    UNDEFINED_OBJECT = b"42704",
    DUPLICATE_OBJECT = b"42710",
    DUPLICATE_ALIAS = b"42712",
    AMBIGUOUS_FUNCTION = b"42725",
    GROUPING_ERROR = b"42803",
    INVALID_RECURSION = b"42P19",
    DATATYPE_MISMATCH = b"42804",
    WRONG_OBJECT_TYPE = b"42809",
    INVALID_FOREIGN_KEY = b"42830",
    CANNOT_COERCE = b"42846",
    UNDEFINED_FUNCTION = b"42883",
    RESERVED_NAME = b"42939",
    GENERATED_ALWAYS = b"428C9",
    UNDEFINED_TABLE = b"42P01",
    UNDEFINED_PARAMETER = b"42P02",
    DUPLICATE_CURSOR = b"42P03",
    DUPLICATE_DATABASE = b"42P04",
    DUPLICATE_PREPARED_STATEMENT = b"42P05",
    DUPLICATE_SCHEMA = b"42P06",
    DUPLICATE_TABLE = b"42P07",
    AMBIGUOUS_PARAMETER = b"42P08",
    INVALID_COLUMN_REFERENCE = b"42P10",
    INVALID_CURSOR_DEFINITION = b"42P11",
    INVALID_TABLE_DEFINITION = b"42P16",
    INVALID_OBJECT_DEFINITION = b"42P17",
    INDETERMINATE_DATATYPE = b"42P18",
    WINDOWING_ERROR = b"42P20",
    DISK_FULL = b"53100",
    OUT_OF_MEMORY = b"53200",
    TOO_MANY_CONNECTIONS = b"53300",
    PROGRAM_LIMIT_EXCEEDED = b"54000",
    STATEMENT_TOO_COMPLEX = b"54001",
    TOO_MANY_COLUMNS = b"54011",
    TOO_MANY_ARGUMENTS = b"54023",
    OBJECT_NOT_IN_PREREQUISITE_STATE = b"55000",
    OBJECT_IN_USE = b"55006",
    CANT_CHANGE_RUNTIME_PARAM = b"55P02",
    LOCK_NOT_AVAILABLE = b"55P03",
    QUERY_CANCELED = b"57014",
    ADMIN_SHUTDOWN = b"57P01",
    CANNOT_CONNECT_NOW = b"57P03",
    IDLE_SESSION_TIMEOUT = b"57P05",
    SYSTEM_ERROR = b"58000",
    IO_ERROR = b"58030",
    UNDEFINED_FILE = b"58P01",
    INTERNAL_ERROR = b"XX000",
    DATA_CORRUPTED = b"XX001",
}

impl SqlState {
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).unwrap_or("XX000")
    }
}

impl fmt::Debug for SqlState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// An error or a notice. It is boxed so that a `Result` stays small in per-value loops.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SqlError(Box<ErrorFields>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorFields {
    pub state: SqlState,
    /// One lower-case line with no full stop.
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// Where it happened, such as the line and column of a COPY.
    pub context: Option<String>,
    /// The line and column in the query's text, each from 1. A line past the last means its end.
    pub place: Option<(u64, u64)>,
    /// The schema and name of the table that it is about.
    pub table: Option<(ObjectId, String)>,
    pub column: Option<String>,
    pub constraint: Option<String>,
}

impl SqlError {
    pub fn new(state: SqlState, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorFields {
            state,
            message: message.into(),
            detail: None,
            hint: None,
            context: None,
            place: None,
            table: None,
            column: None,
            constraint: None,
        }))
    }

    /// Refuses something that PostgreSQL does and Kindred does not.
    pub fn unsupported(feature: impl fmt::Display) -> Self {
        Self::new(SqlState::FEATURE_NOT_SUPPORTED, format!("{feature} is not supported"))
    }

    /// Aborts a transaction that another got in the way of.
    pub fn conflict(detail: impl Into<String>) -> Self {
        Self::new(SqlState::SERIALIZATION_FAILURE, "could not serialize access due to a concurrent change")
            .detail(detail)
            .hint("The transaction might succeed if retried.")
    }

    /// Reports a bug in Kindred, never a user's mistake.
    pub fn internal(message: impl fmt::Display) -> Self {
        Self::new(SqlState::INTERNAL_ERROR, message.to_string())
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.0.detail = Some(detail.into());
        self
    }

    pub fn without_detail(mut self) -> Self {
        self.0.detail = None;
        self
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }

    pub fn context(mut self, context: impl Into<String>) -> Self {
        self.0.context = Some(context.into());
        self
    }

    /// Gives it a place, unless it has one. Line 0 stands for none.
    pub fn at(mut self, line: u64, column: u64) -> Self {
        self.0.place = self.0.place.or((line > 0).then_some((line, column)));
        self
    }

    pub fn without_place(mut self) -> Self {
        self.0.place = None;
        self
    }

    pub fn of_column(mut self, table: &Table, column: &str) -> Self {
        (self.0.table, self.0.column) = (Some((table.schema, table.name.clone())), Some(column.to_owned()));
        self
    }

    pub fn of_constraint(mut self, table: &Table, name: &str) -> Self {
        (self.0.table, self.0.constraint) = (Some((table.schema, table.name.clone())), Some(name.to_owned()));
        self
    }
}

impl Deref for SqlError {
    type Target = ErrorFields;

    fn deref(&self) -> &ErrorFields {
        &self.0
    }
}

impl fmt::Display for SqlError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for SqlError {}

impl From<ArrowError> for SqlError {
    fn from(error: ArrowError) -> Self {
        Self::internal(error)
    }
}

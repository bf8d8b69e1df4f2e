//! Trigonometry, in radians and in degrees. In degrees, the angles of the usual triangles are exact.

use kindred_catalog::Result;

use super::kinds::Double;
use super::math::{defined, in_range};
use super::overloads::{Overload, overloads};

pub(super) static OVERLOADS: &[Overload] = overloads! {
    total "pi"() -> Double = std::f64::consts::PI;
    "degrees"(x: Double) -> Double = in_range(x / 1_f64.to_radians(), x.is_finite(), false)?;
    "radians"(x: Double) -> Double = in_range(x.to_radians(), false, x != 0.0)?;
    "sin"(x: Double) -> Double = defined(x, x.sin())?;
    "cos"(x: Double) -> Double = defined(x, x.cos())?;
    "tan"(x: Double) -> Double = defined(x, x.tan())?;
    "cot"(x: Double) -> Double = defined(x, 1.0 / x.tan())?;
    "asin"(x: Double) -> Double = defined(x, x.asin())?;
    "acos"(x: Double) -> Double = defined(x, x.acos())?;
    total "atan"(x: Double) -> Double = x.atan();
    total "atan2"(y: Double, x: Double) -> Double = y.atan2(x);
    total "sinh"(x: Double) -> Double = x.sinh();
    total "cosh"(x: Double) -> Double = x.cosh();
    total "tanh"(x: Double) -> Double = x.tanh();
    total "asinh"(x: Double) -> Double = if x.abs() < HUGE { x.asinh() } else { doubled_logarithm(x) };
    "acosh"(x: Double) -> Double = defined(x, if x < HUGE { x.acosh() } else { doubled_logarithm(x) })?;
    "atanh"(x: Double) -> Double = defined(x, x.abs().atanh().copysign(x))?;

    "sind"(x: Double) -> Double = sine_and_cosine(x)?.0;
    "cosd"(x: Double) -> Double = sine_and_cosine(x)?.1;
    "tand"(x: Double) -> Double = sine_and_cosine(x).map(|(sine, cosine)| sine / cosine + 0.0)?;
    "cotd"(x: Double) -> Double = sine_and_cosine(x).map(|(sine, cosine)| cosine / sine + 0.0)?;
    "asind"(x: Double) -> Double = defined(x, arcsine(x.abs()).copysign(x))?;
    "acosd"(x: Double) -> Double = defined(x, 90.0 - arcsine(x.abs()).copysign(x))?;
    total "atand"(x: Double) -> Double = x.atan() / 1_f64.atan() * 45.0;
    total "atan2d"(y: Double, x: Double) -> Double = y.atan2(x) / 1_f64.atan() * 45.0;
};

/// From here on, the inverse hyperbolic functions are `ln(2x)`, and Rust's own would overflow.
const HUGE: f64 = 1e150;

fn doubled_logarithm(x: f64) -> f64 {
    (x.abs().ln() + std::f64::consts::LN_2).copysign(x)
}

/// From 0 to 90 degrees. Each stretch is scaled so that its ends are exact.
fn sine(degrees: f64) -> f64 {
    let versine = |degrees: f64| 1.0 - degrees.to_radians().cos();
    if degrees <= 30.0 {
        degrees.to_radians().sin() / 30_f64.to_radians().sin() / 2.0
    } else {
        1.0 - versine(90.0 - degrees) / versine(60.0) / 2.0
    }
}

fn sine_and_cosine(degrees: f64) -> Result<(f64, f64)> {
    let turn = defined(degrees, degrees % 360.0)?;
    let half = if turn.abs() > 180.0 { 360.0 - turn.abs() } else { turn.abs() };
    let quarter = if half > 90.0 { 180.0 - half } else { half };
    let signed = |value: f64, is_negative| if is_negative { -value } else { value };
    Ok((
        signed(sine(quarter), turn.is_sign_negative() != (turn.abs() > 180.0)),
        signed(sine(90.0 - quarter), half > 90.0),
    ))
}

fn arcsine(x: f64) -> f64 {
    if x <= 0.5 { x.asin() / 0.5_f64.asin() * 30.0 } else { 90.0 - x.acos() / 0.5_f64.acos() * 60.0 }
}

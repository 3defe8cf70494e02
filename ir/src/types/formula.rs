//! Sizes as sums of products, in one normal form, so that equal sizes compare equal.

use std::collections::BTreeMap;
use std::fmt;

/// A longer formula is given up as unknown. Repeated squaring of a size would otherwise grow one without bound.
const MAX_FACTORS: usize = 48;

/// A whole number that is never negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Factor {
    Symbol(String),
    /// Rounded down. Every coefficient of the formula lies between 0 and the divisor.
    Quotient(Formula, i64),
}

/// Sorted factors. The degree comes first, so that multiplying two of these by a third keeps their order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Monomial {
    degree: usize,
    factors: Vec<Factor>,
}

/// The coefficient of each product. None is 0. An operation that overflows or grows too long gives `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Formula(BTreeMap<Monomial, i64>);

impl Monomial {
    fn new(mut factors: Vec<Factor>) -> Self {
        factors.sort();
        Self { degree: factors.len(), factors }
    }

    fn without(&self, other: &Self) -> Option<Self> {
        let mut factors = self.factors.clone();
        for factor in &other.factors {
            factors.remove(factors.iter().position(|own| own == factor)?);
        }
        Some(Self::new(factors))
    }
}

impl Formula {
    pub fn product(coefficient: i64, symbols: &[String]) -> Self {
        Self::term(Monomial::new(symbols.iter().cloned().map(Factor::Symbol).collect()), coefficient)
    }

    pub fn number(number: i64) -> Self {
        Self::product(number, &[])
    }

    fn term(monomial: Monomial, coefficient: i64) -> Self {
        Self((coefficient != 0).then_some((monomial, coefficient)).into_iter().collect())
    }

    /// The coefficient and the symbols, if this is no more than their product.
    pub fn as_product(&self) -> Option<(i64, Vec<String>)> {
        let Some((monomial, &coefficient)) = self.0.first_key_value() else { return Some((0, Vec::new())) };
        let symbol = |factor: &Factor| match factor {
            Factor::Symbol(name) => Some(name.clone()),
            Factor::Quotient(..) => None,
        };
        let symbols = monomial.factors.iter().map(symbol).collect::<Option<_>>()?;
        (self.0.len() == 1).then_some((coefficient, symbols))
    }

    pub fn is_never_negative(&self) -> bool {
        self.0.values().all(|&coefficient| coefficient > 0)
    }

    fn length(&self) -> usize {
        let length = |factor: &Factor| match factor {
            Factor::Symbol(_) => 1,
            Factor::Quotient(formula, _) => 1 + formula.length(),
        };
        self.0.keys().flat_map(|monomial| &monomial.factors).map(length).sum()
    }

    fn add_term(&mut self, monomial: Monomial, coefficient: i64) -> Option<()> {
        let sum = self.0.remove(&monomial).unwrap_or(0).checked_add(coefficient)?;
        if sum != 0 {
            self.0.insert(monomial, sum);
        }
        Some(())
    }

    fn if_short(self) -> Option<Self> {
        (self.length() <= MAX_FACTORS).then_some(self)
    }

    pub fn plus(mut self, other: &Self) -> Option<Self> {
        for (monomial, &coefficient) in &other.0 {
            self.add_term(monomial.clone(), coefficient)?;
        }
        self.if_short()
    }

    pub fn minus(self, other: &Self) -> Option<Self> {
        self.plus(&other.times(&Self::number(-1))?)
    }

    pub fn times(&self, other: &Self) -> Option<Self> {
        let mut product = Self::default();
        for (left, &a) in &self.0 {
            for (right, &b) in &other.0 {
                product.add_term(Monomial::new([&left.factors[..], &right.factors].concat()), a.checked_mul(b)?)?;
            }
        }
        product.if_short()
    }

    /// Long division, if it leaves nothing over.
    pub fn divided_by(mut self, divisor: &Self) -> Option<Self> {
        let (leading, &by) = divisor.0.last_key_value()?;
        let mut quotient = Self::default();
        while let Some((monomial, &coefficient)) = self.0.last_key_value() {
            if coefficient.checked_rem(by)? != 0 {
                return None;
            }
            let step = Self::term(monomial.without(leading)?, coefficient / by);
            self = self.minus(&step.times(divisor)?)?;
            quotient = quotient.plus(&step)?;
        }
        Some(quotient)
    }

    /// The quotient by a positive number, rounded down.
    pub fn floor_divided(&self, divisor: i64) -> Option<Self> {
        let mut whole = Self::default();
        let mut rest = Self::default();
        for (monomial, &coefficient) in &self.0 {
            whole.add_term(monomial.clone(), coefficient.div_euclid(divisor))?;
            rest.add_term(monomial.clone(), coefficient.rem_euclid(divisor))?;
        }
        if rest.0.keys().all(|monomial| monomial.degree == 0) {
            return Some(whole);
        }
        whole.plus(&rest.proper_quotient(divisor)?)
    }

    /// Halving twice is quartering: `(a / m + b) / n` is `(a + b·m) / (m·n)`.
    fn proper_quotient(self, divisor: i64) -> Option<Self> {
        for (monomial, &coefficient) in &self.0 {
            if let ([Factor::Quotient(inner, by)], 1) = (&monomial.factors[..], coefficient) {
                let mut others = self.clone();
                others.0.remove(monomial);
                return others.times(&Self::number(*by))?.plus(inner)?.floor_divided(by.checked_mul(divisor)?);
            }
        }
        Self::term(Monomial::new(vec![Factor::Quotient(self, divisor)]), 1).if_short()
    }

    /// The number that this stands for, given one for each symbol.
    pub fn value(&self, symbol: &dyn Fn(&str) -> usize) -> Option<i64> {
        let mut sum = 0i64;
        for (monomial, &coefficient) in &self.0 {
            let mut product = coefficient;
            for factor in &monomial.factors {
                product = product.checked_mul(match factor {
                    Factor::Symbol(name) => symbol(name).try_into().ok()?,
                    Factor::Quotient(formula, divisor) => formula.value(symbol)? / divisor,
                })?;
            }
            sum = sum.checked_add(product)?;
        }
        Some(sum)
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut terms: Vec<_> = self.0.iter().collect();
        terms.sort_by_key(|(monomial, _)| std::cmp::Reverse(monomial.degree));
        for (position, (monomial, &coefficient)) in terms.into_iter().enumerate() {
            if coefficient < 0 || position > 0 {
                f.write_str(if coefficient < 0 { "-" } else { "+" })?;
            }
            let mut words = Vec::new();
            if coefficient.unsigned_abs() != 1 || monomial.degree == 0 {
                words.push(coefficient.unsigned_abs().to_string());
            }
            let is_alone = words.len() + monomial.degree == 1;
            words.extend(monomial.factors.iter().map(|factor| match factor {
                Factor::Quotient(..) if !is_alone => format!("({factor})"),
                _ => factor.to_string(),
            }));
            f.write_str(&words.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(name) => f.write_str(name),
            Self::Quotient(formula, divisor) if formula.0.len() > 1 => write!(f, "({formula})/{divisor}"),
            Self::Quotient(formula, divisor) => write!(f, "{formula}/{divisor}"),
        }
    }
}

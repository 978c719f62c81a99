//! Matching a path to templates as axum does.
//!
//! No release of `matchit` will do: the one that axum uses lets a parameter be empty and has no
//! suffixes, and later ones are the other way round.

use std::cmp::Reverse;

use hashbrown::HashMap;

/// The templates that share some first segments. A value is a route's position in its table.
#[derive(Clone, Debug, Default)]
pub(super) struct Tree {
    value: Option<usize>,
    fixed: HashMap<Box<[u8]>, Tree>,
    /// The most specific is first.
    patterns: Vec<(Pattern, Tree)>,
}

/// A segment with a parameter in it, such as `v{number}.json` or `{*rest}`.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Pattern {
    prefix: Box<[u8]>,
    suffix: Box<[u8]>,
    takes_rest: bool,
}

enum Segment {
    Fixed(Box<[u8]>),
    Pattern(Pattern),
}

impl Tree {
    /// Returns where the value of `template` is kept, or what is wrong with the template. Here and
    /// in [`find`](Self::find), the first slash is left off.
    pub(super) fn entry(&mut self, template: &[u8]) -> Result<&mut Option<usize>, &'static str> {
        let (mut tree, mut is_over) = (self, false);
        for text in template.split(|&byte| byte == b'/') {
            if is_over {
                return Err("a wildcard must come last");
            }
            tree = match parse(text)? {
                Segment::Fixed(text) => tree.fixed.entry(text).or_default(),
                Segment::Pattern(pattern) => {
                    is_over = pattern.takes_rest;
                    let known = tree.patterns.iter().position(|(known, _)| *known == pattern);
                    let at = known.unwrap_or_else(|| {
                        let at = tree.patterns.partition_point(|it| it.0.rank() <= pattern.rank());
                        tree.patterns.insert(at, (pattern, Self::default()));
                        at
                    });
                    &mut tree.patterns[at].1
                }
            };
        }
        Ok(&mut tree.value)
    }

    /// It visits each template's segment at most once, and goes no deeper than the templates do.
    pub(super) fn find(&self, path: &[u8]) -> Option<usize> {
        let (segment, rest) = match path.iter().position(|&byte| byte == b'/') {
            Some(slash) => (&path[..slash], Some(&path[slash + 1..])),
            None => (path, None),
        };
        let descend = |tree: &Self| rest.map_or(tree.value, |rest| tree.find(rest));
        let by_pattern = |(pattern, tree): &(Pattern, Self)| {
            let Pattern { prefix, suffix, takes_rest } = pattern;
            // Comparing byte by byte is much quicker than `memcmp` is with an empty slice.
            let fits = segment.iter().take(prefix.len()).eq(prefix.iter())
                && segment.iter().rev().take(suffix.len()).eq(suffix.iter().rev());
            // A parameter can be empty only before a slash.
            let least = prefix.len() + suffix.len() + usize::from(rest.is_none());
            match (fits && segment.len() >= least, takes_rest) {
                (false, _) => None,
                (true, true) => tree.value,
                (true, false) => descend(tree),
            }
        };
        self.fixed
            .get(segment)
            .and_then(descend)
            .or_else(|| self.patterns.iter().find_map(by_pattern))
    }
}

impl Pattern {
    fn rank(&self) -> impl Ord + use<> {
        (Reverse(self.prefix.len()), Reverse(self.suffix.len()), self.takes_rest)
    }
}

/// A doubled brace stands for itself.
fn parse(mut unread: &[u8]) -> Result<Segment, &'static str> {
    let (mut text, mut parameter) = (Vec::new(), None);
    loop {
        unread = match unread {
            [brace @ (b'{' | b'}'), next, rest @ ..] if next == brace => {
                text.push(*brace);
                rest
            }
            [b'{', rest @ ..] if parameter.is_none() => {
                let end =
                    rest.iter().position(|&byte| byte == b'}').ok_or("a `{` is not closed")?;
                if matches!(rest[..end], [] | [b'*']) {
                    return Err("a parameter needs a name");
                }
                parameter = Some((std::mem::take(&mut text), rest[0] == b'*'));
                &rest[end + 1..]
            }
            [b'{', ..] => return Err("a segment can have only one parameter"),
            [b'}', ..] => return Err("a `}` was not opened"),
            [byte, rest @ ..] => {
                text.push(*byte);
                rest
            }
            [] => break,
        };
    }
    match parameter {
        None => Ok(Segment::Fixed(text.into())),
        Some((_, true)) if !text.is_empty() => Err("a wildcard must come last"),
        Some((prefix, takes_rest)) => {
            Ok(Segment::Pattern(Pattern { prefix: prefix.into(), suffix: text.into(), takes_rest }))
        }
    }
}

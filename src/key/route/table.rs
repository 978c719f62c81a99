//! Finding the listed routes that a request can reach.

use smallvec::SmallVec;

use super::{
    Endpoint, Route,
    readings::{decode, is_plain, readings, tidied},
    tree::Tree,
};
use crate::error::BuildError;

#[derive(Clone, Debug)]
pub(crate) struct RouteTable<T> {
    routes: Vec<Listed<T>>,
    listed: Trees,
    /// The tidied form of each template that has an escape or a last slash. These are kept apart
    /// so that they hide no listed template.
    respelled: Option<Trees>,
}

#[derive(Clone, Debug)]
struct Listed<T> {
    route: Route,
    tidy_template: Vec<u8>,
    value: T,
}

#[derive(Clone, Debug, Default)]
struct Trees {
    by_method: Vec<(String, Tree)>,
    any_method: Tree,
}

/// The routes that some reading of a path names. The one that it names as sent is first.
pub(crate) type Matches<'a, T> = SmallVec<(&'a T, Certainty), 1>;

/// How sure it is that a request reaches a route. The greater is the surer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Certainty {
    /// Only a backend that tidies the path would take it there.
    Loose,
    /// axum has routed it to a handler, whose parameters spell the route once they are decoded.
    Routed,
    Exact,
}

/// A path that can be read in too many ways.
pub(crate) struct AmbiguousPath;

impl<T> RouteTable<T> {
    pub(crate) fn new() -> Self {
        Self { routes: Vec::new(), listed: Trees::default(), respelled: None }
    }

    pub(crate) fn insert(
        &mut self,
        setting: &'static str,
        route: &Route,
        value: T,
    ) -> Result<(), BuildError> {
        let invalid = |problem: &str| BuildError::new(setting, format!("\"{route}\": {problem}"));
        let (position, template) = (self.routes.len(), route.template.as_bytes());
        let entry = self.listed.tree(route).entry(&template[1..]).map_err(invalid)?;
        if let Some(other) = entry.replace(position) {
            return Err(invalid(&format!("it conflicts with \"{}\"", self.routes[other].route)));
        }
        let tidy = tidied(&route.template).unwrap_or_else(|| template.to_vec());
        if tidy != template
            && let Ok(entry) = self.respelled.get_or_insert_default().tree(route).entry(&tidy[1..])
        {
            entry.get_or_insert(position);
        }
        self.routes.push(Listed { route: route.clone(), tidy_template: tidy, value });
        Ok(())
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.routes.iter().map(|listed| &listed.value)
    }

    #[inline]
    pub(crate) fn find(&self, endpoint: Endpoint<'_>) -> Result<Matches<'_, T>, AmbiguousPath> {
        let path = endpoint.path.as_bytes();
        let as_sent = self.listed.find(endpoint.method, path);
        if is_plain(path) && self.respelled.is_none() {
            return Ok(as_sent
                .map(|at| (&self.routes[at].value, Certainty::Exact))
                .into_iter()
                .collect());
        }
        self.find_every_reading(endpoint, as_sent)
    }

    #[inline(never)]
    fn find_every_reading(
        &self,
        endpoint: Endpoint<'_>,
        as_sent: Option<usize>,
    ) -> Result<Matches<'_, T>, AmbiguousPath> {
        let (method, path) = (endpoint.method, endpoint.path.as_bytes());
        let mut found: Vec<_> = as_sent.into_iter().collect();
        for reading in readings(path).ok_or(AmbiguousPath)? {
            let trees = [&self.listed].into_iter().chain(&self.respelled);
            for at in trees.filter_map(|trees| trees.find(method, &reading)) {
                // Whoever lists both `/a` and `/a/` has a backend that tells them apart.
                if found.iter().all(|&known| !self.routes[known].is_respelling_of(&self.routes[at]))
                {
                    found.push(at);
                }
            }
        }
        let routed =
            endpoint.is_routed().then(|| self.listed.find(method, &decode(path))).flatten();
        let certainty = |at| match Some(at) {
            // Most routers, unlike axum, give an empty parameter a 404.
            at if at == as_sent && !endpoint.path.contains("//") => Certainty::Exact,
            at if at == routed => Certainty::Routed,
            _ => Certainty::Loose,
        };
        Ok(found.into_iter().map(|at| (&self.routes[at].value, certainty(at))).collect())
    }
}

impl<T> Listed<T> {
    fn is_respelling_of(&self, other: &Self) -> bool {
        self.route.method == other.route.method && self.tidy_template == other.tidy_template
    }
}

impl Trees {
    fn tree(&mut self, route: &Route) -> &mut Tree {
        let Some(method) = &route.method else {
            return &mut self.any_method;
        };
        let at =
            self.by_method.iter().position(|(known, _)| known == method).unwrap_or_else(|| {
                self.by_method.push((method.clone(), Tree::default()));
                self.by_method.len() - 1
            });
        &mut self.by_method[at].1
    }

    /// A route with the request's method comes before one for any method.
    fn find(&self, method: &str, path: &[u8]) -> Option<usize> {
        let [b'/', path @ ..] = path else {
            return None;
        };
        let with_method = self.by_method.iter().find(|(known, _)| known == method);
        with_method.and_then(|(_, tree)| tree.find(path)).or_else(|| self.any_method.find(path))
    }
}

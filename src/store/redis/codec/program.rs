//! The Lua that runs in Redis, as a script and as a function.

macro_rules! source {
    () => {
        concat!(
            include_str!("../script/base.lua"),
            include_str!("../script/window.lua"),
            include_str!("../script/bucket.lua"),
            include_str!("../script/counters.lua"),
            include_str!("../script/leases.lua"),
            include_str!("../script/money.lua"),
            include_str!("../script/states.lua"),
            include_str!("../script/charge.lua"),
            include_str!("../script/journal.lua"),
            include_str!("../script/steps.lua"),
            include_str!("../script/main.lua"),
        )
    };
}

pub(in crate::store::redis) const SCRIPT: &str = concat!(source!(), "return serve(KEYS, ARGV)");

/// How a server is to run the Lua.
#[derive(Clone, Default)]
pub(in crate::store::redis) struct Program {
    /// The hash that the server knows the script by.
    pub(in crate::store::redis) hash: String,
    /// A function is set up once and not for each call, which counts where calls are small.
    pub(in crate::store::redis) is_function: bool,
}

impl Program {
    /// Returns the library to load. Its name has the hash, so that versions can share a server.
    ///
    /// Redis hides most globals while a library loads, so the first call does the setting up.
    pub(in crate::store::redis) fn library(&self) -> String {
        let (name, source) = (self.function(), source!());
        format!(
            "#!lua name={name}\nlocal function set_up()\n{source}\nreturn serve end\nlocal serve\n\
             redis.register_function('{name}', function(keys, arguments)\n\
             serve = serve or set_up()\nreturn serve(keys, arguments)\nend)"
        )
    }

    pub(in crate::store::redis) fn is_missing_function(error: &redis::ServerError) -> bool {
        error.details().is_some_and(|details| details.starts_with("Function not found"))
    }

    pub(super) fn start_call(&self, command: &mut redis::Cmd) {
        if self.is_function {
            command.arg("FCALL").arg(self.function());
        } else {
            command.arg("EVALSHA").arg(&self.hash);
        }
    }

    fn function(&self) -> String {
        ["tower_quota_", &self.hash].concat()
    }
}

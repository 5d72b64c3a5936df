//! Users and groups: Debian's standard ones, the recipe's, and those that packages add.

use std::collections::BTreeMap;
use std::ops::Range;

use dunnage_recipe::User;
use dunnage_store::{Entry, Result, bad_input, path};

use super::super::archive::Deb;
use super::super::root::Root;
use super::super::script::{self, UNKNOWN};

/// The numbers that Debian keeps for the accounts of packages.
const SYSTEM_IDS: Range<u64> = 100..1000;
const NOGROUP: u64 = 65534;
const NO_HOME: &str = "/nonexistent";
const NO_SHELL: &str = "/usr/sbin/nologin";

// The fields of a line.
const NAME: usize = 0;
const PASSWORD: usize = 1;
const ID: usize = 2;
const MEMBERS: usize = 3;

/// The options of `adduser`, `useradd` and their kin for groups that are followed by a value.
const TAKE_A_VALUE: [&str; 18] = [
    "--home",
    "--home-dir",
    "-d",
    "--shell",
    "-s",
    "--gecos",
    "--comment",
    "-c",
    "--uid",
    "-u",
    "--gid",
    "-g",
    "--ingroup",
    "--groups",
    "-G",
    "--firstuid",
    "--lastuid",
    "--conf",
];

/// The lines of `/etc/passwd` or `/etc/group`, each split into its fields.
struct Table(Vec<Vec<String>>);

pub struct Accounts {
    users: Table,
    groups: Table,
    /// Folders to make, with their owners.
    homes: Vec<(String, (u64, u64))>,
}

#[derive(Default)]
struct NewUser<'a> {
    name: &'a str,
    uid: Option<u64>,
    /// A name or a number.
    group: Option<&'a str>,
    comment: &'a str,
    home: Option<&'a str>,
    shell: Option<&'a str>,
    makes_home: bool,
}

impl Table {
    /// The base's file, or else the one that `base-passwd` would install.
    fn read(root: &Root, name: &str, only_root: &str) -> Result<Self> {
        let mut text = root.read(&format!("/etc/{name}"))?;
        if text.is_empty() {
            text = root.read(&format!("/usr/share/base-passwd/{name}.master"))?;
        }
        if text.is_empty() {
            text = only_root.into();
        }
        let mut table = Self(Vec::new());
        for line in text.lines() {
            table.push(line);
        }
        Ok(table)
    }

    fn push(&mut self, line: &str) {
        self.0.push(line.split(':').map(str::to_owned).collect());
    }

    fn id_of(&self, name: &str) -> Option<u64> {
        let fields = self.0.iter().find(|fields| fields[NAME] == name)?;
        fields.get(ID)?.parse().ok()
    }

    fn has_id(&self, id: u64) -> bool {
        let id = id.to_string();
        self.0.iter().any(|fields| fields.get(ID) == Some(&id))
    }

    /// `wanted` if it is free, or else the lowest free number.
    fn free_id(&self, wanted: Option<u64>) -> Option<u64> {
        let mut ids = wanted.into_iter().chain(SYSTEM_IDS);
        ids.find(|id| !self.has_id(*id))
    }

    /// Also gives each account a locked line in `shadow`, if the base has that file.
    fn write(&self, root: &mut Root, name: &str, shadow: &str, locked: &str) -> Result<()> {
        let lines = self.0.iter().map(|fields| fields.join(":") + "\n");
        root.write(name, String::from_iter(lines))?;
        if !root.has(shadow) {
            return Ok(());
        }

        let mut text = root.read(shadow)?;
        for fields in &self.0 {
            let start = format!("{}:", fields[NAME]);
            let is_shadowed = fields.get(PASSWORD).is_some_and(|it| it == "x");
            if is_shadowed && !text.lines().any(|line| line.starts_with(&start)) {
                text.extend([&start, locked, "\n"]);
            }
        }
        root.write(shadow, text)
    }
}

impl Accounts {
    /// The recipe's users come before those of packages, which then take other numbers.
    pub fn of(root: &Root, declared: &BTreeMap<String, User>) -> Result<Self> {
        let mut users = Table::read(root, "passwd", "root:x:0:0:root:/root:/sbin/nologin")?;
        let mut groups = Table::read(root, "group", "root:x:0:")?;
        for (name, user) in declared {
            if users.id_of(name).is_some() || users.has_id(user.uid.into()) {
                let error = bad_input!("[users.{name}]: Debian has a user with that name or uid");
                return Err(error.hint("choose another, or use the user that is there"));
            }
            users.push(&user.passwd_line(name)?);
            if groups.id_of(name).is_none() {
                groups.push(&format!("{name}:x:{}:", user.gid()));
            }
        }
        Ok(Self {
            users,
            groups,
            homes: Vec::new(),
        })
    }

    /// Follows the package's files in sysusers.d(5).
    pub fn add_declared_by(&mut self, deb: &Deb, root: &Root) -> Result<()> {
        for (name, _) in &deb.entries {
            if !path::parent(name).ends_with("/lib/sysusers.d") || !name.ends_with(".conf") {
                continue;
            }
            // The lines are quoted as a shell's are.
            for line in script::commands(&root.read(name)?, "") {
                let field = |at: usize| line.get(at).map(String::as_str).filter(|it| *it != "-");
                self.add_declared(field);
            }
        }
        Ok(())
    }

    /// The fields are the kind, the name, the number, the comment, the home and the shell.
    fn add_declared<'a>(&mut self, field: impl Fn(usize) -> Option<&'a str>) -> Option<()> {
        let name = field(1)?;
        let id = field(2).unwrap_or_default();
        match field(0)? {
            "g" => self.add_group(name, id.parse().ok()).map(drop),
            "m" => self.add_member(name, id),
            "u" | "u!" => {
                let (uid, group) = id.split_once(':').unwrap_or((id, name));
                self.add_user(NewUser {
                    name,
                    uid: uid.parse().ok(),
                    group: Some(group),
                    comment: field(3).unwrap_or_default(),
                    home: field(4).or(Some("/")),
                    shell: field(5),
                    makes_home: false,
                })
            }
            _ => None,
        }
    }

    /// Follows a call of `adduser`, `useradd`, `addgroup` or `groupadd`, and says whether it was
    /// understood.
    pub fn follow(&mut self, program: &str, arguments: &[&str]) -> bool {
        let mut options = BTreeMap::new();
        let mut names = Vec::new();
        let mut words = arguments.iter().copied();
        while let Some(word) = words.next() {
            if TAKE_A_VALUE.contains(&word) {
                options.insert(word, words.next().unwrap_or_default());
            } else if word.starts_with('-') {
                let (option, value) = word.split_once('=').unwrap_or((word, ""));
                options.insert(option, value);
            } else {
                names.push(word);
            }
        }
        let option = |spellings: &[&str]| spellings.iter().find_map(|it| options.get(it).copied());
        let has = |spellings: &[&str]| option(spellings).is_some();
        let group = option(&["--ingroup", "--gid", "-g"]);

        let is_useradd = program == "useradd";
        let added = match (program, &names[..]) {
            (_, [user, group]) => self.add_member(user, group),
            ("addgroup" | "groupadd", [name]) => {
                let gid = group.and_then(|it| it.parse().ok());
                self.add_group(name, gid).map(drop)
            }
            (_, [name]) => {
                let has_own_group = is_useradd || has(&["--group"]);
                let makes_home = match is_useradd {
                    true => has(&["--create-home", "-m"]),
                    false => !has(&["--no-create-home"]),
                };
                self.add_user(NewUser {
                    name,
                    uid: option(&["--uid", "-u"]).and_then(|it| it.parse().ok()),
                    group: if has_own_group {
                        group.or(Some(name))
                    } else {
                        group
                    },
                    comment: option(&["--gecos", "--comment", "-c"]).unwrap_or_default(),
                    home: option(&["--home", "--home-dir", "-d"]),
                    shell: option(&["--shell", "-s"]),
                    makes_home,
                })
            }
            _ => None,
        };
        added.is_some()
    }

    /// Returns its number.
    fn add_group(&mut self, name: &str, gid: Option<u64>) -> Option<u64> {
        if let Some(gid) = self.groups.id_of(name) {
            return Some(gid);
        }
        let gid = self.groups.free_id(gid).filter(|_| is_name(name))?;
        self.groups.push(&format!("{name}:x:{gid}:"));
        Some(gid)
    }

    fn add_user(&mut self, user: NewUser) -> Option<()> {
        let NewUser { name, comment, .. } = user;
        if self.users.id_of(name).is_some() {
            return Some(());
        }
        let home = user.home.unwrap_or(NO_HOME);
        let shell = user.shell.unwrap_or(NO_SHELL);
        let is_field = |text: &&str| !text.contains([':', '\n', UNKNOWN]);
        if !is_name(name) || ![comment, home, shell].iter().all(is_field) {
            return None;
        }

        let uid = self.users.free_id(user.uid)?;
        let gid = match user.group {
            Some(group) => group
                .parse()
                .ok()
                .or_else(|| self.add_group(group, Some(uid)))?,
            None => NOGROUP,
        };
        self.users
            .push(&format!("{name}:x:{uid}:{gid}:{comment}:{home}:{shell}"));
        if user.makes_home && home != NO_HOME {
            self.homes.push((home.into(), (uid, gid)));
        }
        Some(())
    }

    /// Scripts do this only for accounts that are there.
    fn add_member(&mut self, user: &str, group: &str) -> Option<()> {
        let fields = self.groups.0.iter_mut().find(|it| it[NAME] == group);
        if let Some(members) = fields.and_then(|fields| fields.get_mut(MEMBERS))
            && self.users.id_of(user).is_some()
            && !members.split(',').any(|member| member == user)
        {
            let comma = if members.is_empty() { "" } else { "," };
            members.extend([comma, user]);
        }
        (is_name(user) && is_name(group)).then_some(())
    }

    pub fn write(self, root: &mut Root) -> Result<()> {
        self.users
            .write(root, "/etc/passwd", "/etc/shadow", "!:::::::")?;
        self.groups
            .write(root, "/etc/group", "/etc/gshadow", "!::")?;
        for (home, owner) in self.homes {
            let folder = Entry {
                owner,
                ..Entry::folder()
            };
            root.put_unless_there(&home, folder)?;
        }
        Ok(())
    }
}

fn is_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    !name.is_empty() && name.chars().all(is_allowed)
}

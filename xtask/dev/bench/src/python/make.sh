# Makes a Python service in the current folder, for dunnage and for BuildKit. Its arguments are the
# requirements. $GENERATED is a number of small packages to make up, and $INDEX serves `wheels`.

mkdir -p wheels app/src/service
python3 -m pip download --quiet --only-binary :all: --python-version 3.11 --dest wheels \
    $(for minor in $(seq 5 34); do echo --platform manylinux_2_${minor}_x86_64; done) \
    --platform manylinux2014_x86_64 --platform manylinux2010_x86_64 "$@"

python3 - "$@" <<'END'
import hashlib, json, os, pathlib, random, sys, zipfile

def wheel(name, version, modules):
    info = f"{name}-{version}.dist-info"
    files = {f"{name}/m{number}.py": text for number, text in enumerate(modules)}
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    path = f"wheels/{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, text in files.items():
            archive.writestr(path, text)

def module():
    numbers = random.choices(range(10**6), k=random.randint(10, 200))
    return "".join(f"def f{number}(x):\n    return x * {number}\n" for number in numbers)

random.seed(1)
generated = [f"small{number}" for number in range(int(os.environ["GENERATED"]))]
for name in generated:
    wheel(name, "1", [module() for _ in range(random.randint(1, 40))])
for version in "1", "2":
    wheel("changing", version, [module()])

with open("wheels/index.html", "w") as index:
    for path in sorted(pathlib.Path("wheels").glob("*.whl")):
        digest = hashlib.file_digest(path.open("rb"), "sha256").hexdigest()
        print(f'<a href="{path.name}#sha256={digest}">{path.name}</a>', file=index)

def project(dependencies):
    return f"""[project]
name = "service"
version = "1"
requires-python = "==3.11.*"
dependencies = {json.dumps(dependencies)}
scripts.service = "service.main:main"

[tool.uv]
no-index = true
find-links = ["{os.environ["INDEX"]}"]
environments = ["sys_platform == 'linux' and platform_machine == 'x86_64'"]
"""

pathlib.Path("app/pyproject.toml").write_text(project(["changing==1"]))
pathlib.Path("whole.toml").write_text(project([*sys.argv[1:], *generated, "changing==1"]))
END

cd app
echo 3.11 > .python-version
touch src/service/__init__.py
cat > src/service/main.py <<END
import fastapi, uvicorn, $MODULE

def main():
    app = fastapi.FastAPI()
    app.get("/")(lambda: {"version": $MODULE.__version__})
    uvicorn.run(app, host="0.0.0.0", port=8000)
END

# Both builders start from one base, which holds only the interpreter.
uv lock --quiet
cp pyproject.toml ../base.toml
cp uv.lock ../base.lock
dunnage init
dunnage image --arch cpu --to docker-archive:../base.tar:dunnage-benchmark:base
mv "$DUNNAGE_CACHE" ../first-cache

cp ../whole.toml pyproject.toml
uv lock --quiet
cp uv.lock ../whole.lock
python3 -m pip install --quiet --target ../uv uv==0.12.21
cp ../uv/bin/uv uv
cat > Dockerfile <<'END'
FROM dunnage-benchmark:base
USER 0
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_NO_MANAGED_PYTHON=1 UV_LIBC=gnu
WORKDIR /project
COPY pyproject.toml uv.lock ./
RUN --mount=source=uv,target=/uv ["/uv", "sync", "--frozen", "--no-install-project", "--no-cache", "--compile-bytecode"]
COPY src /app
END

"""A Conan 2 recipe, which packages the checkout that it lies in: `conan create cmake/conan`.

CUDA and NCCL come from the machine.
"""

# Conan has no types, and replaces `settings` and `options` with objects of its own.
# mypy: disable-error-code="import-not-found, import-untyped, misc, attr-defined"

import re
from pathlib import Path

from conan import ConanFile
from conan.errors import ConanInvalidConfiguration
from conan.tools.build import check_min_cppstd
from conan.tools.cmake import CMake, CMakeDeps, CMakeToolchain, cmake_layout
from conan.tools.files import copy

SOURCES = ("CMakeLists.txt", "LICENSE", "cmake/*", "include/*", "examples/tools/*")
SIMULATOR_SOURCES = ("tests/CMakeLists.txt", "tests/sim/*")


class Ncclpp(ConanFile):
    name = "ncclpp"
    description = "Checked C++17 collectives over NCCL and CUDA, with deadlines"
    license = "MIT"
    topics = ("nccl", "cuda", "collectives")
    settings = ("os", "arch", "compiler", "build_type")
    options = {"doctor": [True, False], "sim": [True, False]}
    default_options = {"doctor": True, "sim": True}

    @property
    def checkout(self) -> Path:
        return Path(self.recipe_folder).parents[1]

    def set_version(self) -> None:
        header = (self.checkout / "include/ncclpp/detail/base/config.hpp").read_text("utf-8")
        self.version = ".".join(re.findall(r"#define NCCLPP_VERSION_[A-Z]+ (\d+)", header))

    def export_sources(self) -> None:
        for pattern in SOURCES + SIMULATOR_SOURCES:
            copy(self, pattern, self.checkout, self.export_sources_folder, excludes="build")

    def requirements(self) -> None:
        if self.options.doctor:
            for library in ("cli11/[>=2.1]", "fmt/[>=9.1]", "nlohmann_json/[>=3.9]"):
                # They are compiled into the doctor, so a user's own versions do not conflict.
                self.requires(library, visible=False)

    def validate(self) -> None:
        if self.settings.os != "Linux":
            raise ConanInvalidConfiguration("NCCL needs Linux")
        if self.settings.get_safe("compiler.cppstd"):
            check_min_cppstd(self, 17)

    def layout(self) -> None:
        cmake_layout(self)

    def generate(self) -> None:
        libraries = CMakeDeps(self)
        # Conan's default would offer fmt 10 to nobody who asks for 9.1 or later.
        libraries.set_property("fmt", "cmake_config_version_compat", "AnyNewerVersion")
        libraries.generate()
        toolchain = CMakeToolchain(self)
        toolchain.cache_variables.update(
            NCCLPP_BUILD_TESTS=False,
            NCCLPP_BUILD_EXAMPLES=False,
            NCCLPP_BUILD_DOCTOR=bool(self.options.doctor),
            NCCLPP_BUILD_SIM=bool(self.options.sim),
        )
        toolchain.generate()

    def build(self) -> None:
        cmake = CMake(self)
        cmake.configure()
        cmake.build()

    def package(self) -> None:
        CMake(self).install()
        copy(self, "LICENSE", self.source_folder, Path(self.package_folder, "licenses"))

    def package_info(self) -> None:
        # ncclpp's own CMake package finds CUDA and NCCL, which one that Conan generates would not.
        self.cpp_info.set_property("cmake_find_mode", "none")
        self.cpp_info.builddirs = ["lib/cmake/ncclpp"]
        self.runenv_info.prepend_path("PATH", str(Path(self.package_folder, "bin")))
